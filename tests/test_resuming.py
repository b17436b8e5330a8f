"""Killed runs, and folders that belong to another run."""

import shutil
import signal
import subprocess
import sys

import pytest
from filelock import FileLock
from helpers import write_examples
from safetensors.torch import load_file
from torch.testing import assert_close

from msgen_cli import main

# Dies with the optimiser's file of step 4 half written.
KILLED = """
import os, signal, sys
import torch
from msgen_cli import main
save = torch.save
def dying(value, path):
    save(value, path)
    if str(path).endswith("checkpoint-4/optimizer.pt"):
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = dying
main(sys.argv[1:])
"""
LAST = ["--resume_from_checkpoint", "last"]


@pytest.fixture
def command(checkpoint, tmp_path):
    """Of a finished run in `run`. One record has only an answer."""
    path = write_examples(tmp_path)
    path.write_text(path.read_text().replace('"there is no dog"', "null"))
    flags = ["train", "--model_name_or_path", str(checkpoint), "--train_file", str(path), "--use_cpu", "--use_peft"]
    flags += ["--max_steps", "7", "--save_steps", "2", "--per_device_train_batch_size", "1"]
    flags += ["--config_overrides", "dropout=0.1", "--output_dir"]
    assert main([*flags, str(tmp_path / "run")]) == 0
    return flags


def assert_same_result(folder, other):
    assert_close(*(load_file(place / "adapter_model.safetensors") for place in (folder, other)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "run.lock"}


def test_a_run_killed_while_saving_resumes_to_the_same_result(command, tmp_path):
    command = [*command, str(tmp_path / "killed"), "--save_total_limit", "1"]
    assert subprocess.run([sys.executable, "-c", KILLED, *command]).returncode == -signal.SIGKILL
    assert {path.name for path in (tmp_path / "killed").glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-4"}
    assert main([*command, *LAST]) == 0
    assert_same_result(tmp_path / "killed", tmp_path / "run")


@pytest.mark.parametrize(
    "cut", ["checkpoint-2/adapter_model.safetensors", "checkpoint-6/trainer_state.json", "adapter_model.safetensors"]
)
def test_so_does_one_killed_in_its_first_save_at_the_end_of_another_or_in_its_last(command, tmp_path, cut):
    written = (tmp_path / "run" / cut).stat().st_mtime_ns
    shutil.copytree(tmp_path / "run", broken := tmp_path / "broken")
    for path in contents(broken):
        if path.stat().st_mtime_ns > written:
            path.unlink()
    (broken / cut).write_bytes((broken / cut).read_bytes()[:100])
    assert main([*command, str(broken), *LAST]) == 0
    assert_same_result(broken, tmp_path / "run")


def test_another_runs_output_is_never_touched(command, checkpoint, tmp_path, capsys):
    run, other = tmp_path / "run", write_examples(tmp_path, "other.jsonl")
    assert main([*command, str(tmp_path / "second"), "--seed", "1"]) == 0
    before = contents(run)
    for flags, message in [
        ([], "holds another run"),
        ([*LAST, "--train_file", str(other)], "has another training data"),
        ([*LAST, "--learning_rate", "0.1"], "has another learning_rate"),
        (["--resume_from_checkpoint", str(tmp_path / "second/checkpoint-2")], "holds another run"),
        (["--resume_from_checkpoint", str(run / "checkpoint-2")], "holds another run"),
        (["--resume_from_checkpoint", str(checkpoint)], "not a whole checkpoint"),
    ]:
        assert main([*command, str(run), *flags]) == 1
        assert message in capsys.readouterr().err
    with FileLock(run / "run.lock"):
        assert main([*command, str(run), *LAST]) == 1
        assert "a run is training in" in capsys.readouterr().err
    scoring = ["--do_train", "false", "--validation_file", str(other), "--generation_max_length", "12"]
    assert main([*command, str(run), *scoring]) == 0
    assert contents(run) == before

    shutil.copytree(checkpoint, model := tmp_path / "model")
    assert main([*command, str(model), *LAST]) == 1
