"""`msgen predict`, stopped and started again."""

import signal
import subprocess
import sys

import pytest
from filelock import FileLock
from helpers import QUESTIONS, make_photos, read_lines

from msgen import prediction
from msgen.data.records import write_records
from msgen_cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")

KILLED = """
import os, signal, sys
import msgen_cli
from msgen import prediction

answer, calls = prediction._answer, []
def dying(*args):
    calls.append(1)
    return answer(*args) if len(calls) < 3 else os.kill(os.getpid(), signal.SIGKILL)
prediction._answer = dying
msgen_cli.main(sys.argv[1:])
"""


@pytest.fixture
def command(checkpoint, tmp_path):
    """Ten records that take turns on three photos. The last two are alike."""
    for index, photo in enumerate(make_photos()):
        photo.save(tmp_path / f"{index}.png")
    numbers = [*range(9), 8]
    records = [{"id": f"0{n}", "image": str(tmp_path / f"{n % 3}.png"), "question": QUESTIONS[n // 3]} for n in numbers]
    write_records(tmp_path / "questions.jsonl", records)
    flags = ["--model", str(checkpoint), "--max_new_tokens", "12", "--batch_size", "2"]
    return ["predict", str(tmp_path / "questions.jsonl"), *flags, "--output", str(tmp_path / "out.jsonl")]


@pytest.fixture
def asked(monkeypatch):
    ids, answer = [], prediction._answer
    monkeypatch.setattr(
        prediction, "_answer", lambda vqa, batch, o: ids.extend(r["id"] for r in batch) or answer(vqa, batch, o)
    )
    return ids


def texts(path):
    return [(row["id"], row["image"], row["answer"], row["explanation"]) for row in read_lines(path)]


def test_a_killed_run_loses_and_repeats_nothing(command, asked, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, *command]).returncode == -signal.SIGKILL
    output = tmp_path / "out.jsonl"
    assert [row["id"] for row in read_lines(output)] == ["00", "03", "06", "01"]
    with output.open("ab") as file:
        file.write('{"id": "04", "answer": "é'.encode()[:-1])
    assert main(command) == 0
    assert asked == ["04", "07", "02", "05", "08", "08"]
    assert main([*command, "--output", str(tmp_path / "whole.jsonl")]) == 0
    assert texts(output) == texts(tmp_path / "whole.jsonl")
    assert [row[0] for row in texts(output)] == [row["id"] for row in read_lines(tmp_path / "questions.jsonl")]


def test_only_failed_rows_are_asked_again(command, asked, tmp_path):
    (tmp_path / "1.png").rename(tmp_path / "away.png")
    assert main(command) == 1
    (tmp_path / "away.png").rename(tmp_path / "1.png")
    asked.clear()
    assert main(command) == main(command) == 0
    assert asked == ["01", "04", "07"]
    assert len(texts(tmp_path / "out.jsonl")) == 10


def test_rows_on_a_changed_photo_are_asked_again(command, asked, tmp_path, capsys):
    assert main(command) == 0
    make_photos(1)[0].save(tmp_path / "0.png")
    asked.clear()
    assert main(command) == 0
    assert asked == ["00", "03", "06"]
    assert "7 of 10 rows are kept" in capsys.readouterr().err


def test_another_run_cannot_go_on_with_the_file(command, tmp_path, capsys):
    assert main(command) == 0
    before = (tmp_path / "out.jsonl").read_bytes()
    for flags, message in [(["--num_beams", "2"], "other decoding"), (["--optimize", "none"], "other optimize")]:
        assert main([*command, *flags]) == 1
        assert message in capsys.readouterr().err
    with FileLock(tmp_path / "out.jsonl.lock"):
        assert main(command) == 1
    assert "another run is writing" in capsys.readouterr().err
    questions = tmp_path / "questions.jsonl"
    questions.write_text(questions.read_text().replace("dog", "cat"))
    assert main(command) == 1
    assert "other records" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == before
