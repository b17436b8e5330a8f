"""The shipped model, on the bundled photo."""

import json
from pathlib import Path

import pytest
from transformers import AutoModel

import msgen
from msgen.checkpoints import DEFAULT_FOLDER
from msgen.metrics import box_iou
from msgen_cli import main

PHOTO = Path(__file__).parents[1] / "examples/photos/coffee.jpg"
CUP = (172, 18, 410, 306)


@pytest.fixture(scope="module")
def vqa():
    return msgen.load()


def test_it_is_small_and_names_no_folder():
    assert sum(path.stat().st_size for path in DEFAULT_FOLDER.glob("*.safetensors")) <= 25e6
    assert json.loads((DEFAULT_FOLDER / "adapter_config.json").read_text())["base_model_name_or_path"] is None
    assert msgen.adapters.read_stamp(DEFAULT_FOLDER).donor == "HuggingFaceTB/SmolVLM-500M-Instruct"


def test_it_finds_denies_and_names_what_is_pointed_at(vqa):
    questions = ["Where is the cup?", "Is there a cup?", "Is there a dog?", f"What is [this]{CUP}?"]
    where, cup, dog, pointed = vqa(PHOTO, questions, batch_size=4)
    assert (box_iou([result["regions"][0]["box"] for result in (where, cup, pointed)], [CUP]) > 0.5).all()
    assert (cup["answer"], dog["answer"], dog["regions"]) == ("yes", "no", [])
    assert pointed["answer"] in ("cup", "mug", "coffee", "coffee cup")
    direct = vqa(PHOTO, "What drink is this?", direct=True)
    assert (direct["answer"].lower(), direct["explanation"]) in (("coffee", None), ("espresso", None))


def test_it_saves_as_an_ordinary_checkpoint(vqa, tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    vqa.save_pretrained(folder)
    saved = AutoModel.from_pretrained(folder).state_dict()
    assert all(value.cpu().equal(saved[name]) for name, value in vqa.model.state_dict().items())
    (folder / "model.safetensors").unlink()  # 2 GB


def test_the_command_line_uses_it(tmp_path, capsys):
    assert main(["ask", str(PHOTO), "Is there a spoon?", "--draw", str(tmp_path / "figure.png")]) == 0
    assert capsys.readouterr().out.startswith("Answer: yes\nBecause there is a [spoon](")
    assert (tmp_path / "figure.png").exists()
