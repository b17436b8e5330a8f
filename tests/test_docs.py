"""The manual's snippets: all in Python, and the commands that need no large data.

The README's run on the default model. For the other pages, a tiny model stands in for it.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import make_model

import msgen
from msgen.data.records import read_records
from msgen_cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "msgen/default/README.md"]
COMMANDS = re.compile(r"^msgen (?:ask|predict|calibrate|evaluate) (?!.*runs/).*", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples/photos", folder / "examples/photos")
    shutil.copy(ROOT / "examples/photos/coffee.jpg", folder / "photo.jpg")
    (folder / "questions.csv").write_text("image,question\nphoto.jpg,What is it?\n")
    assert (
        main(
            [
                "prepare",
                "--shapes",
                "20",
                "--validation",
                "0",
                "--test",
                "0",
                "--output",
                str(folder / "runs/shapes-data"),
            ]
        )
        == 0
    )
    shutil.copytree(folder / "runs/shapes-data/images", folder / "images")
    for name in ("validation", "test"):
        shutil.copy(folder / "runs/shapes-data/train.jsonl", folder / f"{name}.jsonl")
    model, processor = make_model(vlm=True)
    model.generation_config.max_length = 36
    vqa = msgen.ExplainedVQAPipeline(model, processor=processor)
    msgen.calibrate(vqa, list(read_records(folder / "validation.jsonl")))
    for name in ("mine", "stand-in"):
        vqa.save_pretrained(folder / name)
    msgen.add_adapter(model).save_pretrained(folder / "runs/circuits")
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_snippets_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    with monkeypatch.context() as patch:
        patch.setattr("msgen.checkpoints.DEFAULT_FOLDER", files / "stand-in")
        for command in COMMANDS.findall("".join(blocks(page, "sh"))):
            flags = ["--no_java"] * command.startswith("msgen evaluate")
            assert main(shlex.split(command, comments=True)[1:] + flags) == 0, command
    if page != PAGES[0]:
        monkeypatch.setattr("msgen.checkpoints.DEFAULT_FOLDER", files / "stand-in")
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                path,
                anchor,
            )
