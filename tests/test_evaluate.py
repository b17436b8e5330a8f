"""`msgen evaluate` and `msgen submission`."""

import json

import pytest
from helpers import read_lines, write_examples

from msgen_cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")
KEYS = ("accuracy", "bleu4", "meteor", "rouge_l", "cider", "spice", "union_iou", "matched_iou")


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def evaluate(capsys, references, *flags, status=0):
    assert main(["evaluate", "--references", str(references), "--no_java", "--json", *map(str, flags)]) == status
    return json.loads(capsys.readouterr().out)


def test_the_references_themselves_score_full_marks_in_any_order(tmp_path, capsys):
    rows = read_lines(references := write_examples(tmp_path))
    bare = [{name: row[name] for name in ("id", "answer", "explanation")} for row in reversed(rows)]
    scores = evaluate(capsys, references, "--predictions", write(tmp_path / "p.jsonl", bare))
    assert [scores[key] and round(scores[key]) for key in KEYS] == [100, 100, None, 100, 1000, None, 100, 100]
    assert (scores["intervals"]["accuracy"], scores["settings"]) == ([100, 100], None)


def test_breakdowns_and_failed_rows_in_the_table(tmp_path, capsys):
    kinds = [("query", "head", "x"), ("query", "tail", "y"), ("verify", "tail", "y")]
    rows = [
        {"image": "a.jpg", "question": "?", "answer": "a", "type": kind, "ood": part, "site": site}
        for kind, part, site in kinds
    ]
    references = write(tmp_path / "r.jsonl", rows)
    predictions = write(
        tmp_path / "p.jsonl", [{"answer": "a"}, {"answer": "a", "error": "no photo"}, {"answer": "A", "error": None}]
    )
    scores = evaluate(capsys, references, "--predictions", predictions, "--by", "site", status=1)
    found = {
        field: {name: value["score"] for name, value in scores[f"accuracy_by_{field}"].items()}
        for field in ("type", "ood", "site")
    }
    assert found == {
        "type": {"query": 50, "verify": 100},
        "ood": {"head": 100, "tail": 50},
        "site": {"x": 100, "y": 50},
    }
    assert main(["evaluate", "--references", references, "--predictions", predictions]) == 1
    table = " ".join(capsys.readouterr().out.split())
    assert "accuracy 66.67 3 bleu4 missing: no reference has text" in table
    assert "1 predictions failed" in table


def test_missing_repeated_and_unknown_ids_are_named(tmp_path, capsys):
    references = write_examples(tmp_path)
    predictions = write(tmp_path / "p.jsonl", [{"id": key, "answer": "a"} for key in ("000", "001", "001", 2)])
    assert main(["evaluate", "--references", str(references), "--predictions", predictions]) == 1
    output = capsys.readouterr()
    assert not output.out
    for fault in ("missing from the predictions: 002", "repeated in the predictions: 001", "the references: 2"):
        assert fault in output.err
    assert main(["evaluate", "--references", str(references), str(references), "--predictions", predictions]) == 1
    assert "3 ids are repeated in the references" in capsys.readouterr().err


def test_a_model_scores_as_its_predictions_do_and_both_record_the_settings(checkpoint, tmp_path, capsys):
    references, output = write_examples(tmp_path), tmp_path / "p.jsonl"
    flags = ["--model", str(checkpoint), "--num_beams", "2", "--max_new_tokens", "30", "--device", "cpu"]
    direct = evaluate(capsys, references, *flags)
    assert main(["predict", str(references), "--output", str(output), "--optimize", "lossless", *flags]) == 0
    assert evaluate(capsys, references, "--predictions", output) == direct
    settings = direct["settings"]
    assert (settings["checkpoint"], settings["precision"]) == (str(checkpoint), "float32")
    assert (settings["decoding"]["num_beams"], settings["decoding"]["max_new_tokens"]) == (2, 30)


def test_submission_files(tmp_path, capsys):
    questions = write(tmp_path / "q.jsonl", [{"id": key, "image": "a.jpg", "question": "?"} for key in ("012", "7")])
    predictions = write(tmp_path / "p.jsonl", [{"id": 7, "answer": 2}, {"id": "012", "answer": "Red"}])
    expected = {
        "gqa": [{"questionId": "012", "prediction": "red"}, {"questionId": "7", "prediction": "2"}],
        "vqa": [{"question_id": 12, "answer": "red"}, {"question_id": 7, "answer": "2"}],
    }
    for server, entries in expected.items():
        command = ["submission", predictions, "--questions", questions, "--server", server, "--output"]
        assert main([*command, str(tmp_path / server)]) == 0
        assert json.loads((tmp_path / server).read_text()) == entries
    write(tmp_path / "p.jsonl", [{"id": 7, "error": "no photo"}, {"id": "012", "answer": "Red"}])
    assert main([*command, str(tmp_path / "other")]) == 1
    assert "prediction 7: it failed: no photo" in capsys.readouterr().err
    assert not (tmp_path / "other").exists()
