"""Files that earlier releases saved. They are never made again: a new format adds a folder beside them."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import QUESTIONS, make_batch, make_model, make_photos
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoModel

import msgen
from configuration_msgen import FORMAT_VERSION

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")
STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["paper", "vlm", "paper-adapter", "vlm-adapter"])
def test_stored_files_give_the_same_output(version, name):
    folder = STORED / f"format-{version}"
    expected = json.loads((folder / "expected.json").read_bytes())[name]
    vqa = msgen.load(folder / name, "cpu", base=folder / name.removesuffix("-adapter") if "adapter" in name else None)
    results = vqa(make_photos(), QUESTIONS, max_new_tokens=20)
    assert [[result["answer"], result["explanation"]] for result in results] == expected["outputs"]
    assert vqa.model(**make_batch(vqa.processor)).loss.item() == pytest.approx(expected["loss"], rel=1e-4)


def test_a_newer_format_is_refused(checkpoint, tmp_path, monkeypatch):
    config = shutil.copytree(checkpoint, tmp_path / "full") / "config.json"
    saved = json.loads(config.read_bytes())
    assert saved["format_version"] == FORMAT_VERSION
    config.write_text(json.dumps(saved | {"format_version": FORMAT_VERSION + 1, "d_model": "as yet unknown"}))
    with monkeypatch.context() as patch:
        patch.setattr("modeling_msgen.stamp_msgen.FORMAT_VERSION", FORMAT_VERSION + 1)
        msgen.add_adapter(make_model()[0]).save_pretrained(tmp_path / "adapter")
    for load, name in [(msgen.load, "full"), (AutoModel.from_pretrained, "full"), (msgen.load, "adapter")]:
        with pytest.raises((ValueError, StrictDataclassError), match=f"saved in format {FORMAT_VERSION + 1}.*upgrade"):
            load(tmp_path / name)
