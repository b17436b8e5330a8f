"""Tuning on answers alone."""

import json

import pytest
from helpers import ANSWERS, EXPLANATIONS, make_model, read_lines, write_examples

import msgen
from msgen.training.self_explanation import correct
from msgen_cli import main


@pytest.mark.parametrize(
    ("explanation", "given", "wanted", "expected"),
    [
        ("the [cup](1, 2, 3, 4) is Red", "red", "dark blue", "the [cup](1, 2, 3, 4) is dark blue"),
        ("this is a [dog](1, 2, 3, 4)", "dog", "wolf", "this is a [wolf](1, 2, 3, 4)"),
        ("there are 2: [cups](1, 2, 3, 4)", "2", "3", "there are 3: [cups](1, 2, 3, 4)"),
        ("the [red cup](1, 2, 3, 4) is red", "red", "blue", None),
        ("the [cup](1, 2, 3, 4) is colored", "red", "blue", None),
        ("there is no dog", "no", "yes", None),
    ],
)
def test_a_stated_answer_is_replaced_only_where_that_is_safe(explanation, given, wanted, expected):
    assert correct(explanation, given, wanted) == expected


def test_new_answers_are_learned_and_still_explained(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in make_model(lively=False, init_std=0.1, label_smoothing=0.0):
        part.save_pretrained("new")
    rows = read_lines(write_examples(tmp_path))
    flags = ["train", "--use_cpu", "--learning_rate", "5e-3", "--save_strategy", "no", "--direct_task_ratio", "1"]
    first = ["--model_name_or_path", "new", "--train_file", "records.jsonl", "--max_steps", "250"]
    assert main([*flags, *first, "--output_dir", "taught"]) == 0

    # One row keeps its explanation, one only its answer, and one gets another answer.
    answers = [*ANSWERS[:2], "tea"]
    mixed = [
        rows[0],
        *({**row, "answer": a, "explanation": None} for row, a in zip(rows[1:], answers[1:], strict=True)),
    ]
    mixed[2]["answer"] = ["tea", ANSWERS[2]]  # the model's own answer is accepted, but is not the one trained
    (tmp_path / "mixed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in mixed))
    flags += ["--model_name_or_path", "taught", "--train_file", "mixed.jsonl", "--max_steps", "100", "--use_peft"]
    assert main([*flags, "--output_dir", "tuned"]) == 0
    assert "explained 2 of 2 answers" in capsys.readouterr().out
    results = msgen.load("tuned")(rows)
    assert [result["answer"] for result in results] == answers
    assert results[1]["explanation"] == EXPLANATIONS[1]
    assert results[2]["explanation"].endswith(") is tea")
    assert [len(result["regions"]) for result in results] == [2, 0, 1]
