import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import QUESTIONS, make_model, make_photos, read_lines

import msgen
from msgen.calibration import CALIBRATION_FILE, Calibration, apply_fit, fit_logistic, weight_sample
from msgen.data.records import write_records
from msgen.fitting import Case, box_outcome, fit_cases
from msgen.metrics.confidence import confidence_scores, risk_coverage
from msgen_cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")
SHORT = ["--max_new_tokens", "16"]


@pytest.fixture(scope="module", autouse=True)
def fine_evidence():
    """All that random weights give lies beyond the usual clamp."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("msgen.answering.evidence.TINY", 1e-200)
        yield


@pytest.fixture(scope="module")
def fitted(checkpoint, tmp_path_factory):
    """A checkpoint fitted on 60 records, of which it answers a third rightly."""
    folder = tmp_path_factory.mktemp("fitted")
    shutil.copytree(checkpoint, folder / "model")
    records = []
    for index in range(60):
        make_photos(index // 3)[0].save(path := folder / f"{index // 3}.png")
        records.append({"id": str(index), "image": str(path), "question": QUESTIONS[index % 3], "answer": "never"})
    for record, result in zip(records[::3], msgen.load(checkpoint)(records[::3], max_new_tokens=16), strict=True):
        record["answer"] = result["answer"]
    write_records(folder / "records.jsonl", records)
    assert main(["calibrate", str(folder / "records.jsonl"), "--model", str(folder / "model"), *SHORT]) == 0
    return folder, records


def test_the_fit_recovers_a_known_model():
    rng = np.random.default_rng(0)
    a, b = rng.normal(3, 4, 20_000), rng.normal(0, 0.5, 20_000)
    outcomes = rng.random(20_000) < 1 / (1 + np.exp(-(0.5 * a - 2 * b - 1)))
    fit = fit_logistic([{"a": x, "b": y, "same": 7.0} for x, y in zip(a, b, strict=True)], outcomes.tolist())
    assert fit == pytest.approx({"a": 0.5, "b": -2, "same": 0, "bias": -1}, abs=0.08)
    assert apply_fit(fit_logistic([{"a": x} for x in a[:98]], [1] * 98), {"a": 0}) == pytest.approx(0.99)


def test_quality_is_measured_on_photos_that_the_fit_has_not_seen():
    """Each photo's own feature gives its outcome away, but says nothing of another."""
    cases = [Case("box", {str(n): float(n == photo) for n in range(10)}, photo % 2, photo) for photo in range(10)] * 10
    fits, report = fit_cases(cases)
    assert all(abs(apply_fit(fits["box"], case.evidence) - case.outcome) < 0.1 for case in cases)
    assert report["box"]["brier"] >= 0.24


def test_confidence_scores_by_hand():
    found = confidence_scores([0.95, 0.95, 0.3, 0.3, 1.0], [1, 0, 0, 1, 1])
    assert found == pytest.approx(
        {"count": 5, "ece": (0.9 + 0.4) / 5, "brier": 1.485 / 5, "constant_brier": 0.24, "auroc": 4 / 6}
    )
    levels, coverage, risk = risk_coverage([0.95, 0.95, 0.3, 0.3, 1.0], [1, 0, 0, 1, 1])
    assert [*levels, *coverage, *risk] == pytest.approx([1, 0.95, 0.3, 0.2, 0.6, 1, 0, 1 / 3, 0.4])


def test_a_box_is_judged_only_against_its_own_label():
    record = {"explanation": "a [Cup](0, 0, 10, 10) on a [table](0, 0, 50, 50)"}
    boxes = [("cup", [0, 0, 10, 6]), ("cup", [0, 0, 50, 50]), ("dog", [0, 0, 10, 10]), ("", [0, 0, 50, 50])]
    assert [box_outcome({"label": label, "box": box}, record) for label, box in boxes] == [True, False, None, True]


def test_fitted_scores_travel_with_the_checkpoint_and_can_abstain(fitted, tmp_path):
    folder, records = fitted
    vqa = msgen.load(folder / "model", max_new_tokens=16, batch_size=30)
    results = vqa(records)
    assert all(result["calibrated"] for result in results)
    right = [result["answer"] == record["answer"] for result, record in zip(results, records, strict=True)]
    assert np.mean([result["score"] for result in results]) == pytest.approx(np.mean(right), abs=0.03)

    level = float(np.median([result["score"] for result in results]))
    assert 10 <= sum(result["score"] < level for result in results) <= 30
    for result, careful in zip(results, vqa(records, min_score=level), strict=True):
        expected = (result["answer"], None) if result["score"] >= level else (None, result["answer"])
        assert (careful["answer"], careful.get("withheld")) == expected
    for options in ({"explanation": "it is"}, {"candidates": ["yes"]}, {"do_sample": True}):
        assert not vqa(records[0], **options)["calibrated"]
    assert not vqa(records[0]["image"], 'Where is "cup"?')["calibrated"]

    vqa.save_pretrained(tmp_path)
    for other in (transformers.pipeline("explained-vqa", model=str(tmp_path)), msgen.load(tmp_path, dtype="bfloat16")):
        assert other(records[0], max_new_tokens=16)["calibrated"]


def test_a_fit_is_applied_to_the_right_evidence():
    model, processor = make_model()
    fits = {
        "box": {"first_edge": 0, "other_edges": 0, "area": 1, "bias": 0},
        "explained": {"written": 0, "words": 0, "direct": 1, "bias": 0},
    }
    vqa = msgen.ExplainedVQAPipeline(model, True, Calibration(fits, weight_sample(model)), processor=processor)
    photo, marker = make_photos()[0].resize((1000, 1000)), model.config.marker_token_id
    result = vqa(photo, QUESTIONS[0], max_new_tokens=30, sequence_bias=[[[marker], 50.0]])
    assert result["regions"]
    for region in result["regions"]:
        area = np.prod(np.subtract(region["box"][2:], region["box"][:2]) + 1) / 1e6
        assert (region["calibrated"], region["score"]) == (True, pytest.approx(area / (1 + area), abs=3e-3))
    batch = processor(photo, QUESTIONS[0], result["answer"], return_tensors="pt")
    scores = model(**batch).logits[0].log_softmax(-1).gather(1, batch.labels.T)
    opening = len(processor.template.phrases["answer_opening"])
    assert np.log(result["score"]) == pytest.approx(scores[opening:].sum().item(), abs=0.01)


def test_other_weights_have_no_fit(fitted, tmp_path):
    folder, records = fitted
    vqa = msgen.load(folder / "model", max_new_tokens=16)
    with torch.no_grad():
        vqa.model.speaker.fc1.weight += 0.01
    assert not vqa(records[0])["calibrated"]
    with pytest.raises(ValueError, match="fitted to these weights and"):
        vqa(records[0], min_score=0.1)
    vqa.save_pretrained(tmp_path)
    assert not (tmp_path / CALIBRATION_FILE).exists()
    with pytest.raises(ValueError, match="fitted to other weights"):
        msgen.load(tmp_path, calibration=folder / "model" / CALIBRATION_FILE)


@pytest.mark.parametrize("flags", [[], ["--use_peft"]])
def test_training_discards_the_fit_and_refits_on_validation_data(fitted, tmp_path, flags):
    folder, records = fitted
    data = str(folder / "records.jsonl")
    command = ["train", "--model_name_or_path", str(folder / "model"), "--train_file", data, "--use_cpu", *flags]
    command += [
        "--max_steps",
        "2",
        "--learning_rate",
        "0.01",
        "--max_self_explained",
        "0",
        "--generation_max_length",
        "16",
    ]
    (tmp_path / "plain").mkdir()
    shutil.copy(folder / "model" / CALIBRATION_FILE, tmp_path / "plain")
    assert main([*command, "--output_dir", str(tmp_path / "plain")]) == 0
    assert not (tmp_path / "plain" / CALIBRATION_FILE).exists()
    assert (
        main(
            [
                *command,
                "--output_dir",
                str(tmp_path / "refit"),
                "--validation_file",
                data,
                "--per_device_eval_batch_size",
                "60",
            ]
        )
        == 0
    )
    assert [msgen.load(tmp_path / name)(records[0])["calibrated"] for name in ("plain", "refit")] == [False, True]


def test_withheld_answers_count_as_wrong(fitted, tmp_path, capsys):
    folder, _ = fitted
    command = ["evaluate", "--references", str(folder / "records.jsonl"), "--json", "--no_java"]
    output = str(tmp_path / "predictions.jsonl")
    assert main([*command, "--model", str(folder / "model"), *SHORT, "--min_score", "1", "--output", output]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["accuracy"], scores["withheld"], scores["settings"]["optimize"]) == (0, 60, "lossless")
    assert scores["confidence"]["calibrated"] and scores["confidence"]["constant_brier"] > 0.2
    assert read_lines(tmp_path / "predictions.jsonl")[0]["answer"] is None
    assert main([*command, "--predictions", output]) == 0
    assert json.loads(capsys.readouterr().out)["confidence"] == scores["confidence"]


def test_calibrate_refuses_too_little_and_never_replaces_its_input(fitted, tmp_path, capsys):
    folder, records = fitted
    write_records(few := tmp_path / "few.jsonl", records[:9])
    for flags, message in [([], "at least 50"), (["--output", str(few)], "not a file of fitted scores")]:
        assert main(["calibrate", str(few), "--model", str(folder / "model"), *SHORT, *flags]) == 1
        assert message in capsys.readouterr().err
    assert len(read_lines(few)) == 9


def test_a_model_that_only_answers_directly_is_fitted_too(fitted):
    model, processor = make_model(vlm=True, direct_task=True)
    vqa = msgen.ExplainedVQAPipeline(model, processor=processor, max_new_tokens=6)
    assert list(msgen.calibrate(vqa, fitted[1])) == ["direct"]
    assert vqa(fitted[1][0])["calibrated"]
