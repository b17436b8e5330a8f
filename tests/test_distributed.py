"""Several processes, through the committed Accelerate configs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    ANSWERS,
    EXPLANATIONS,
    QUESTIONS,
    VARIANTS,
    make_batch,
    make_model,
    make_photos,
    read_lines,
    write_examples,
)
from torch.testing import assert_close

import msgen
from msgen.training import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")

CONFIGS = Path(__file__).parents[1] / "examples/accelerate_configs"
# Each process would draw the Selector's noise for itself, so it is held at zero.
SCRIPT = """
import json, os, sys
import accelerate, torch
from msgen.training import main
torch.rand_like = lambda like, dtype: torch.full_like(like, 0.5, dtype=dtype)
if os.environ.get("ACCELERATE_USE_FSDP") == "true" and "--use_cpu" in sys.argv[1]:
    # torch shards on a CPU too, but Accelerate offers that only on accelerators.
    start = accelerate.state.AcceleratorState.__init__
    def sharded(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
    accelerate.state.AcceleratorState.__init__ = sharded
    torch._C._get_accelerator = lambda: torch.device("cpu")
for flags in json.loads(sys.argv[1]):
    main(flags)
    assert accelerate.PartialState().num_processes == int(sys.argv[2])
"""


def launch(folder, config, runs, *options, processes=2):
    (script := folder / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--config_file", CONFIGS / config, "--num_processes", str(processes), *options]
    options += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, script, json.dumps(runs), str(processes)]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("config", ["ddp", "fsdp"])
def test_two_processes_train_resume_and_score_as_one_with_twice_the_batch(config, tmp_path, monkeypatch):
    rows = read_lines(write_examples(tmp_path))
    # With one record a process, some batches have no box, and one has no explanation.
    for name, records in (("train", [*rows, {**rows[0], "explanation": None}]), ("validation", [*rows, *rows[:2]])):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    common = ["--train_file", str(tmp_path / "train"), "--validation_file", str(tmp_path / "validation"), "--use_cpu"]
    # With its usual epsilon, Adam would magnify rounding noise.
    common += ["--adam_epsilon", "1", "--learning_rate", "0.05", "--lr_scheduler_type", "constant", "--save_steps", "2"]
    common += ["--generation_max_length", "24", "--per_device_eval_batch_size", "2", "--max_self_explained", "0"]
    common += ["--dataloader_drop_last", "--gradient_checkpointing", "--resume_from_checkpoint", "last"]
    runs = {"paper": [], "paper-peft": ["--use_peft"], "vlm": [], "vlm-peft": ["--use_peft"]}
    for name in runs:
        for part in make_model(vlm="vlm" in name):
            part.save_pretrained(tmp_path / name)

    def command(name, size, steps="4"):
        sizes = ["--per_device_train_batch_size", size, "--max_steps", steps]
        folders = ["--model_name_or_path", str(tmp_path / name), "--output_dir", str(tmp_path / f"{name}-{size}")]
        return [*common, *runs[name], *sizes, *folders]

    stages = ["--vision_cache_dir", str(tmp_path / "cache"), "--pointer_epochs", "1", "--max_self_explained", "5"]
    commands = [command(name, "1", steps) for name in runs for steps in "24"]
    commands += [[*command("vlm-peft", "1"), *stages, "--output_dir", str(tmp_path / "stages")]] * (config == "ddp")
    launch(tmp_path, f"{config}.yaml", commands, "--mixed_precision", "no")
    assert (tmp_path / "vlm-1/checkpoint-4/pytorch_model_fsdp.bin").exists() == (config == "fsdp")

    monkeypatch.setattr(torch, "rand_like", lambda like, dtype: torch.full_like(like, 0.5, dtype=dtype))
    for name in runs:
        main(command(name, "2"))
        start, two, one = (msgen.load_checkpoint(tmp_path / f"{name}{end}")[0].state_dict() for end in ("", "-1", "-2"))
        assert_close(two, one, atol=2e-5, rtol=1e-4)
        assert (two["speaker.fc2.weight"] - start["speaker.fc2.weight"]).abs().max() > 5e-4
        two, one = (json.loads((tmp_path / f"{name}-{size}/eval_results.json").read_text()) for size in "12")
        for score in ("eval_accuracy", "eval_matched_iou"):
            assert two[score] == pytest.approx(one[score], abs=0.1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("use_peft", [False, True], ids=["full", "peft"])
@pytest.mark.parametrize("vlm", [False, True], ids=["paper", "vlm"])
@pytest.mark.parametrize(("config", "processes"), [("one_gpu", 1), ("ddp", 2), ("fsdp", 2)])
def test_each_config_learns_in_bf16_on_gpus(config, processes, vlm, use_peft, tmp_path):
    model, processor = make_model(lively=False, vlm=vlm, init_std=0.1, head_dim_multiplier=2)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "start")
    path = write_examples(tmp_path)
    flags = ["--model_name_or_path", str(tmp_path / "start"), "--train_file", str(path), "--validation_file", str(path)]
    flags += ["--output_dir", str(tmp_path / "run"), "--resume_from_checkpoint", "last", "--save_steps", "20"]
    flags += ["--bf16", "--gradient_checkpointing", "--use_peft", str(use_peft), "--learning_rate", "5e-3"]
    flags += ["--per_device_train_batch_size", "2", "--per_device_eval_batch_size", "1", "--logging_steps", "10"]
    flags += ["--generation_max_length", "40", "--dataloader_num_workers", "0"]
    if processes > torch.cuda.device_count():  # NCCL wants a GPU for each
        flags += ["--ddp_backend", "gloo"]
    launch(tmp_path, f"{config}.yaml", [[*flags, "--max_steps", steps] for steps in ("20", "40")], processes=processes)

    history = json.loads((tmp_path / "run/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "loss" in entry] == [10, 20, 30, 40]
    batch, (tuned, _) = make_batch(processor), msgen.load_checkpoint(tmp_path / "run")
    assert tuned(**batch).loss < 0.9 * model(**batch).loss


@pytest.mark.parametrize("use_peft", [False, True], ids=["full", "peft"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_parameter_is_left_unused_whatever_the_batch_holds(variant, use_peft):
    model, processor = make_model(**VARIANTS[variant])
    model = (msgen.add_adapter(model) if use_peft else model).train()
    for explanation in (EXPLANATIONS[0], EXPLANATIONS[1], None):
        model.zero_grad()
        model(**processor(make_photos()[0], QUESTIONS[0], ANSWERS[0], explanation, return_tensors="pt")).loss.backward()
        assert not [name for name, value in model.named_parameters() if value.requires_grad and value.grad is None]
