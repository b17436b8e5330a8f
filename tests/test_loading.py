"""Saved folders, opened in new processes with and without the package."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import QUESTIONS, VARIANTS, make_batch, make_model, make_photos
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoProcessor

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA
from msgen.checkpoints import load_checkpoint

SCRIPT = """
import json, sys
installed, folder, copy, photo, question = sys.argv[1:]
options = {}
if installed == "yes":
    import modeling_msgen
else:
    for name in ("msgen", "configuration_msgen", "modeling_msgen", "processing_msgen"):
        sys.modules[name] = None  # importing them now fails
    options["trust_remote_code"] = True
from transformers import AutoConfig, AutoModel, AutoProcessor
config, model, processor = (auto.from_pretrained(folder, **options) for auto in (AutoConfig, AutoModel, AutoProcessor))
inputs = processor(images=photo, text=question, return_tensors="pt")
ids = model.generate(**inputs, num_beams=2, max_new_tokens=24)
model.save_pretrained(copy)
processor.save_pretrained(copy)
print(json.dumps({
    "modules": [type(part).__module__.split(".")[0] for part in (config, model, processor)],
    "ids": ids.tolist(),
    "logits": model(**inputs, decoder_input_ids=ids).logits[0, -1].tolist(),
    "result": processor.post_process_explanations(ids, [(40, 60)]),
}))
"""


@pytest.mark.parametrize("variant", ["default", "vlm"])
def test_new_processes_give_the_originals_output(variant, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, processor = make_model(**VARIANTS[variant])
    make_photos()[0].save(photo := tmp_path / "photo.png")
    inputs = make_batch(processor, slice(0, 1), labels=False)
    ids = model.generate(**inputs, num_beams=2, max_new_tokens=24)
    for part in (model, processor):
        part.save_pretrained(folder := tmp_path / "original")
    for index, installed in enumerate(["no", "no", "yes"]):  # each opens what the one before saved
        copy = tmp_path / f"copy{index}"
        command = [sys.executable, "-c", SCRIPT, installed, folder, copy, photo, QUESTIONS[0]]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        output = json.loads(done.stdout)
        packages = ["configuration_msgen", "modeling_msgen", "processing_msgen"]
        assert output["modules"] == (packages if installed == "yes" else ["transformers_modules"] * 3)
        assert output["ids"] == ids.tolist()
        assert output["result"] == processor.post_process_explanations(ids, [(40, 60)])
        assert_close(torch.tensor(output["logits"]), model(**inputs, decoder_input_ids=ids).logits[0, -1])
        folder = copy


def test_the_folder_holds_safetensors_and_the_real_config_class(checkpoint):
    assert {path.suffix for path in checkpoint.iterdir()} == {".safetensors", ".json", ".py"}
    assert "class MSGeNConfig(" in (checkpoint / "configuration_msgen.py").read_text()
    assert "lm_head.weight" not in load_file(checkpoint / "model.safetensors")  # tied


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_reloads_whole(variant, tmp_path):
    model, processor = make_model(**VARIANTS[variant])
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    reloaded, info = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert type(reloaded) is MSGeNForExplainedVQA
    assert type(AutoConfig.from_pretrained(tmp_path)) is MSGeNConfig
    assert not any(info.values())
    assert (reloaded.lm_head.weight is reloaded.get_input_embeddings().weight) == ("vlm" not in variant)
    actual, expected = reloaded(**make_batch(AutoProcessor.from_pretrained(tmp_path))), model(**make_batch(processor))
    assert_close((actual.loss, actual.logits), (expected.loss, expected.logits), rtol=0, atol=1e-5)


def test_both_attention_implementations_agree_on_a_padded_batch(checkpoint):
    batch = make_batch(AutoProcessor.from_pretrained(checkpoint))
    eager, sdpa = (AutoModelForSeq2SeqLM.from_pretrained(checkpoint, attn_implementation=n) for n in ("eager", "sdpa"))
    assert_close(eager(**batch).logits, sdpa(**batch).logits, atol=1e-3, rtol=1e-4)


def test_overrides_reach_the_processor_or_are_refused(checkpoint, tmp_path):
    model, processor = load_checkpoint(checkpoint, order="alpha")
    assert model.config.order == "alpha"
    assert processor.tokenizer.decode(make_batch(processor).labels[0, :3]) == "Answer: spoon"
    for settings, message in [({"d_model": 64}, "fix d_model"), ({"oder": "alpha"}, "no setting oder")]:
        with pytest.raises(ValueError, match=message):
            load_checkpoint(checkpoint, **settings)
    with pytest.raises(ValueError, match="not an MSGeN checkpoint"):
        load_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a Hub id"):
        load_checkpoint(tmp_path / "absent")
