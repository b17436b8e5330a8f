"""PEFT on both trunks, and on a stand-in for the default."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import make_batch, make_donor, make_model, write_examples
from peft import AutoPeftModelForSeq2SeqLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel

import msgen
from msgen import checkpoints
from msgen.training.arguments import parse_arguments
from msgen_cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")
both_trunks = pytest.mark.parametrize("vlm", [False, True], ids=["paper", "vlm"])

RELOAD = """
import sys
import msgen, peft, transformers
from safetensors.torch import load_file, save_file
folder, logits = sys.argv[1], {}
for name in ("paper", "vlm"):
    base = transformers.AutoModel.from_pretrained(f"{folder}/{name}/base")
    adapter, batch = f"{folder}/{name}/adapter", load_file(f"{folder}/{name}/batch")
    logits[f"{name}/peft"] = peft.PeftModel.from_pretrained(base, adapter)(**batch).logits
    logits[f"{name}/auto"] = transformers.AutoModel.from_pretrained(adapter)(**batch).logits
    logits[f"{name}/merged"] = msgen.load(adapter, device="cpu").model(**batch).logits
save_file(logits, f"{folder}/logits")
"""


def save_base(folder, seed=0, **settings):
    for part in make_model(seed, **settings):
        part.save_pretrained(folder)
    return msgen.load_checkpoint(folder)


def tune(model, processor, folder, seed=0, config=None):
    """Saves an adapter after one large step, and returns its logits."""
    torch.manual_seed(seed)
    tuned = get_peft_model(model, config or msgen.lora_config(model, r=4))
    tuned.train()(**make_batch(processor)).loss.backward()
    torch.optim.Adam(tuned.parameters(), 0.02).step()
    tuned.eval().save_pretrained(folder)
    return logits_of(tuned, processor)


@torch.no_grad()
def logits_of(model, processor):
    return model(**make_batch(processor)).logits


def assert_same(actual, expected):
    assert_close(actual, expected, atol=0.02, rtol=1e-3)


@pytest.fixture
def install_default(tmp_path, monkeypatch):
    def install(seed):
        torch.manual_seed(seed)
        tune(*msgen.from_smolvlm(make_donor(), neck_dim=16), folder := tmp_path / f"default-{seed}", seed)
        monkeypatch.setattr(checkpoints, "DEFAULT_FOLDER", folder)

    return install


def test_adapters_reload_in_a_new_process_through_every_loader(tmp_path, monkeypatch):
    expected = {}
    for name in ("paper", "vlm"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)  # the base's path must hold elsewhere too
        model, processor = save_base("base", vlm=name == "vlm", freeze_batch_norm=False)
        before, expected[name] = logits_of(model, processor), tune(model, processor, "adapter")
        assert (expected[name] - before).abs().max() > 0.5
        save_file(dict(make_batch(processor)), "batch")
    done = subprocess.run([sys.executable, "-c", RELOAD, tmp_path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    logits = load_file(tmp_path / "logits")
    assert len(logits) == 6
    for key, value in logits.items():
        assert_same(value, expected[key.partition("/")[0]])


@both_trunks
def test_two_adapters_switch_and_merge(vlm, tmp_path):
    model, processor = save_base(tmp_path / "base", vlm=vlm)
    plain = logits_of(model, processor)
    expected = {name: tune(*msgen.load_checkpoint(tmp_path / "base"), tmp_path / name, ord(name)) for name in "XY"}
    both = AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "X", "X")
    both.load_adapter(tmp_path / "Y", "Y")
    for name in "YXY":
        both.set_adapter(name, inference_mode=True)
        assert_close(logits_of(both.eval(), processor), expected[name])
    with both.disable_adapter():
        assert_close(logits_of(both, processor), plain)
    both.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged, report = AutoModel.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    assert_same(logits_of(merged, processor), expected["Y"])


@both_trunks
def test_a_wrong_base_is_an_error_in_every_loader(vlm, tmp_path):
    tune(*save_base(tmp_path / "base", vlm=vlm), adapter := tmp_path / "adapter")
    PeftModel.from_pretrained(msgen.load_checkpoint(tmp_path / "base", "bfloat16")[0], adapter)
    with pytest.raises(ValueError, match="another order"):
        PeftModel.from_pretrained(msgen.load_checkpoint(tmp_path / "base", order="alpha")[0], adapter)
    with pytest.raises(ValueError, match="other weights"):  # it would be applied twice
        PeftModel.from_pretrained(msgen.load_checkpoint(adapter)[0], adapter)
    other, _ = save_base(tmp_path / "base", seed=1, vlm=vlm)
    with pytest.raises(ValueError, match="other weights"):
        other.load_adapter(str(adapter))
    with pytest.raises(ValueError, match="other weights"):
        PeftModel.from_pretrained(other, adapter)
    with pytest.raises(ValueError, match="does not hold the weights"):
        msgen.load(adapter)


def test_adapters_of_the_default_outlive_its_weights(install_default, tmp_path):
    install_default(0)
    model, processor = msgen.load_checkpoint()
    start = logits_of(model, processor)
    expected = {"own": tune(model, processor, tmp_path / "own")}
    expected["second"] = tune(*msgen.load_checkpoint(tmp_path / "own"), tmp_path / "second")
    flags = ["--train_file", str(write_examples(tmp_path)), "--use_cpu", "--max_steps", "2", "--use_peft"]
    for name, rate in (("still", "0"), ("trained", "0.02")):
        command = ["train", "--model_name_or_path", "default", "--output_dir", str(tmp_path / name), *flags]
        assert main([*command, "--learning_rate", rate]) == 0
        expected[name] = logits_of(PeftModel.from_pretrained(msgen.load_checkpoint()[0], tmp_path / name), processor)
    assert_close(expected["still"], start)
    assert (expected["trained"] - start).abs().max() > 0.5

    shutil.rmtree(checkpoints.DEFAULT_FOLDER)
    install_default(1)
    for name, logits in expected.items():
        assert_same(logits_of(*msgen.load_checkpoint(tmp_path / name)), logits)
    with pytest.raises(ValueError, match="other weights"):
        PeftModel.from_pretrained(msgen.load_checkpoint()[0], tmp_path / "trained")


@both_trunks
def test_use_peft_trains_the_heads_and_keeps_changed_settings(vlm, tmp_path):
    base, _ = save_base(tmp_path / "base", vlm=vlm)
    flags = ["train", "--train_file", str(write_examples(tmp_path)), "--use_cpu", "--max_steps", "2", "--use_peft"]
    assert main([*flags, "--model_name_or_path", str(tmp_path / "base"), "--output_dir", str(tmp_path / "a")]) == 0
    flags += ["--config_overrides", "order=alpha"]
    assert main([*flags, "--model_name_or_path", str(tmp_path / "a"), "--output_dir", str(tmp_path / "b")]) == 0
    model, processor = msgen.load_checkpoint(tmp_path / "b")
    assert (model.config.order, processor.order) == ("alpha", "alpha")
    moved = {name for name, value in model.state_dict().items() if not value.equal(base.state_dict()[name])}
    for part in ("selector.", "speaker.", "pointer.", "coordinate_head.", "embed_added.", "decoder."):
        assert any(part in name for name in moved), part
    assert not [name for name in moved if "backbone" in name or "embed_tokens" in name or "lm_head" in name]


def test_a_lora_config_of_ones_own_loads_too(tmp_path):
    config = LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q_proj"])
    expected = tune(*save_base(tmp_path / "base"), tmp_path / "adapter", config=config)
    assert_same(logits_of(*msgen.load_checkpoint(tmp_path / "adapter")), expected)


def test_a_moved_base_is_given_by_flag(tmp_path, capsys):
    tune(*save_base(tmp_path / "base"), tmp_path / "adapter")
    write_examples(tmp_path)
    (tmp_path / "base").rename(tmp_path / "moved")
    command = ["ask", str(tmp_path / "0-0.png"), "What?", "--model", str(tmp_path / "adapter"), "--json"]
    assert main(command) == 1
    assert "pass its place as base" in capsys.readouterr().err
    assert main([*command, "--base", str(tmp_path / "moved")]) == 0
    assert json.loads(capsys.readouterr().out)["answer"]


def test_use_peft_has_a_learning_rate_of_its_own():
    flags = ([], ["--use_peft"], ["--use_peft", "--learning_rate", "5e-5"])
    assert [parse_arguments(argv)[3].learning_rate for argv in flags] == [5e-5, 3e-4, 5e-5]
