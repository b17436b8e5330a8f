"""Pushing and loading with the real client, in processes that know only a stand-in for the Hub."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from helpers import make_donor, make_model, make_photos, write_examples
from hub_stand_in import Hub

import msgen

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")

TOKEN = "hf_standInToken"
QUESTION = "What is in the photo?"  # the cards'
PUSH = """
import pathlib, sys
import huggingface_hub, peft
import msgen
from msgen_cli import main

donor, token = sys.argv[1:]
for name in ("paper", "vlm"):
    model, processor = msgen.load_checkpoint(name)
    processor.push_to_hub(f"org/{name}")
    model.push_to_hub(f"org/{name}")
msgen.load("paper").push_to_hub("org/public", private=False)
msgen.from_smolvlm(donor)[0].push_to_hub("org/from-folder")
msgen.add_adapter(msgen.from_smolvlm(donor)[0]).push_to_hub("org/on-donor")
model, _ = msgen.load_checkpoint("paper")
msgen.push_adapter(peft.get_peft_model(model, msgen.lora_config(model), "mine"), "org/on-folder")

flags = ["train", "--train_file", "records.jsonl", "--validation_file", "records.jsonl", "--use_cpu", "--push_to_hub"]
flags += ["--max_steps", "2", "--save_steps", "1", "--generation_max_length", "20", "--hub_token", token]
for name, more in (("full", ["vlm"]), ("adapter", ["org/paper", "--use_peft"])):
    pathlib.Path(name).mkdir()
    for stray in ("photo.jpg", "predictions.jsonl", "report.html", "notes.json", "secret.py"):
        pathlib.Path(name, stray).write_text("private")
    assert main([*flags, "--output_dir", name, "--hub_model_id", f"org/{name}", "--model_name_or_path", *more]) == 0

huggingface_hub.upload_file(path_or_fileobj=b"# Mine", path_in_repo="README.md", repo_id="org/public")
msgen.load("paper").push_to_hub("org/public")
try:
    msgen.load("paper").push_to_hub("org/adapter")
except ValueError as error:
    print(error)
"""
WITHOUT_PACKAGE = """
import sys
for name in ("msgen", "configuration_msgen", "modeling_msgen", "processing_msgen"):
    sys.modules[name] = None
"""


def run(hub, folder, script, *arguments):
    """The lines that it prints, from a new home."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    clean |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": tempfile.mkdtemp(dir=folder)}
    clean |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    guard = f"from huggingface_hub.constants import ENDPOINT; assert ENDPOINT == {hub.url!r}\n"
    command = [sys.executable, "-c", guard + script, *arguments]
    done = subprocess.run(command, cwd=folder, env=clean, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def snippet(hub, repo):
    return re.search(r"```python\n(.*?)```", hub.files[repo]["README.md"].decode(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushing")
    for name in ("paper", "vlm"):
        for part in make_model(vlm=name == "vlm"):
            part.save_pretrained(folder / name)
    write_examples(folder)
    make_photos()[0].save(folder / "photo.jpg")
    return folder


@pytest.fixture(scope="module")
def hub(folder):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            hub.printed = run(hub, folder, PUSH, make_donor(), TOKEN)
            yield hub
        finally:
            hub.shutdown()


def test_repositories_are_private_unless_asked(hub):
    assert len(hub.private) == 8
    assert [repo for repo, is_private in hub.private.items() if not is_private] == ["org/public"]


def test_only_weights_settings_code_and_the_card_go_up(hub, folder):
    assert set(hub.files["org/adapter"]) - {n for n in hub.files["org/paper"] if "processor" in n or "token" in n} <= {
        *("adapter_config.json", "adapter_model.safetensors", "README.md"),
        *(name for name in hub.files["org/paper"] if name.endswith("_msgen.py")),
    }
    assert set(hub.files["org/full"]) == set(hub.files["org/vlm"])
    secrets = [TOKEN, str(folder), make_donor(), str(Path(msgen.__file__).parents[1]), "records.jsonl"]
    for repo, files in hub.files.items():
        for name, content in files.items():
            assert name.endswith((".safetensors", ".json", "_msgen.py", "README.md")), (repo, name)
            assert not [secret for secret in secrets if secret.encode() in content], (repo, name)


def test_the_card_has_the_base_the_data_and_the_scores(hub, folder):
    card = hub.files["org/adapter"]["README.md"].decode()
    scores = json.loads((folder / "adapter/eval_results.json").read_text())
    assert "base_model: org/paper" in card
    assert "| Data | 3 records |" in card
    assert f"| Validation `loss` | {scores['eval_loss']:.4g} |" in card


def test_a_written_card_and_a_repository_of_the_other_kind_are_left_alone(hub):
    assert hub.files["org/public"]["README.md"] == b"# Mine"
    assert hub.printed[-1] == "org/adapter holds an adapter; choose another repository"
    assert "model.safetensors" not in hub.files["org/adapter"]


@pytest.mark.parametrize("installed", [True, False])
def test_the_cards_snippet_gives_the_originals_tokens(hub, folder, installed):
    names = ("paper", "vlm", "full")
    script = "".join(snippet(hub, f"org/{name}") + "print(ids.tolist())\n" for name in names)
    if installed:
        script = "import modeling_msgen\n" + script.replace(", trust_remote_code=True", "")
    printed = run(hub, folder, script if installed else WITHOUT_PACKAGE + script)
    for name, line in zip(names, printed[1::2], strict=True):
        model, processor = msgen.load_checkpoint(folder / name)
        assert (
            json.loads(line)
            == model.generate(**processor(folder / "photo.jpg", QUESTION, return_tensors="pt")).tolist()
        )


def test_adapters_load_by_name_and_ask_for_a_base_that_is_not_on_the_hub(hub, folder):
    script = snippet(hub, "org/adapter")
    for repo, base in (("org/on-folder", "paper"), ("org/on-donor", make_donor())):
        script += f"BASE_FOLDER = {base!r}\n{snippet(hub, repo)}"
    script += "try:\n    msgen.load('org/on-folder')\nexcept ValueError as error:\n    print(error)"
    tuned, untrained, _, refusal = run(hub, folder, script)
    expected = msgen.load(folder / "adapter", base=folder / "paper")(folder / "photo.jpg", QUESTION)
    assert repr(expected["explanation"]) in tuned
    assert repr(msgen.load(folder / "paper")(folder / "photo.jpg", QUESTION)["explanation"]) in untrained
    assert "does not say where its base is" in refusal
