"""Checking, correcting and watching an explanation. References come from the processor and `forward` alone."""

import json
import re

import numpy as np
import pytest
import torch
from helpers import EXPLANATIONS, QUESTIONS, SIZES, make_model, make_photos

import msgen
from msgen.answering.audit import judge
from msgen_cli import main
from processing_msgen import find_regions

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")
PHOTOS = make_photos()


def pipeline(**settings):
    model, processor = make_model(**settings)
    return msgen.ExplainedVQAPipeline(model, processor=processor, device="cpu", max_new_tokens=40)


@pytest.fixture(scope="module", params=[False, True], ids=["paper", "vlm"])
def vqa(request):
    return pipeline(vlm=request.param)


def probability(vqa, photo, question, answer, explanation=None, alter=None):
    """Of the answer's tokens and the end token."""
    batch = vqa.processor(photo, question, answer, explanation, return_tensors="pt")
    if alter is not None:
        alter(batch["pixel_values"][0])
    count = len(vqa.processor.tokenizer.encode(" " + answer, add_special_tokens=False)) + 1
    with torch.no_grad():
        scores = vqa.model(**batch).logits[0].double().log_softmax(-1).gather(1, batch.labels.T)
    return scores[-count:].sum().exp().item()


def test_the_evidence_test_hides_what_it_says(vqa):
    def hide(pixels):
        pixels[:, 8:32, 0:16] = 0

    def keep(pixels):
        pixels[:, :8] = pixels[:, :, 16:] = 0

    given = ["the [pipe](0, 16, 32, 64) is red.", "the [cup](0, 0, 60, 40).", "there is no dog."]
    photos = [PHOTOS[2], PHOTOS[0], PHOTOS[1]]
    boxed, whole, plain = vqa(photos, QUESTIONS, explanation=given, audit=True, batch_size=3)
    for name, alter in {"original": None, "hidden": hide, "kept": keep, "blind": torch.Tensor.zero_}.items():
        expected = probability(vqa, PHOTOS[2], QUESTIONS[0], boxed["answer"], alter=alter)
        assert boxed["audit"][name] == pytest.approx(expected, rel=1e-2, abs=0)
    assert boxed["audit"]["random"] not in (boxed["audit"]["original"], boxed["audit"]["blind"])
    again = vqa.audit(PHOTOS[2], QUESTIONS[0], boxed)
    assert again["random"] == pytest.approx(boxed["audit"]["random"], rel=1e-3, abs=0)
    # A random box of the photo's size has one place to go.
    assert whole["audit"]["random"] == pytest.approx(whole["audit"]["blind"], rel=1e-3, abs=0)
    assert [plain["audit"][name] for name in ("hidden", "kept", "random")] == [None] * 3


@pytest.mark.parametrize(
    ("hidden", "kept", "random", "blind", "verdict"),
    [
        (0.1, 0.3, 0.7, 0.1, "supported"),
        (0.1, 0.9, 0.1, 0.1, "supported"),
        (0.1, 0.3, 0.2, 0.1, "unsupported"),
        (0.75, 0.9, 0.8, 0.1, "unsupported"),
        (0.8, 0.8, 0.8, 0.8, "guess"),
    ],
)
def test_verdicts(hidden, kept, random, blind, verdict):
    assert judge(0.8, blind, hidden=hidden, kept=kept, random=random) == verdict
    assert judge(0.8, blind) == ("guess" if verdict == "guess" else "uncited")
    assert judge(0.008, blind / 100, hidden=hidden / 100, kept=kept / 100, random=random / 100) == "unlikely"


@pytest.mark.parametrize("num_beams", [1, 2])
def test_given_explanations_of_any_length_are_continued(vqa, num_beams):
    given = ["the [spoon](32.5, 6, 42, 32) is", None, f"Because {EXPLANATIONS[2]}."]
    results = vqa(PHOTOS, QUESTIONS, explanation=given, batch_size=3, num_beams=num_beams, max_new_tokens=60)
    assert results[0]["explanation"].startswith(given[0])
    assert results[0]["regions"][0]["box"] == [32.5, 6, 42, 32]
    assert results[2]["explanation"] == EXPLANATIONS[2]

    inputs = vqa.processor(PHOTOS[2], QUESTIONS[2], "x", EXPLANATIONS[2], return_tensors="pt")
    start = vqa.model.prepare_decoder_input_ids_from_labels(inputs.pop("labels"))[:, :-2]
    start = start[:, : (start[0] == vqa.processor.tokenizer.convert_tokens_to_ids(":")).nonzero().max() + 1]
    ids = vqa.model.generate(**inputs, decoder_input_ids=start, max_length=61)
    if num_beams == 1:  # beams weigh the length of what was given too
        assert results[2]["answer"] == vqa.processor.post_process_explanations(ids, SIZES[2:])[0]["answer"]


def test_a_records_own_explanation_is_used_only_when_asked(vqa):
    record = {"image": PHOTOS[0], "question": QUESTIONS[0], "explanation": "there is no dog."}
    assert vqa(record, explanation=True)["explanation"] == "there is no dog" != vqa(record)["explanation"]


def test_what_cannot_be_done_is_said():
    alpha, beta, untaught = pipeline(order="alpha"), pipeline(), pipeline(knows_direct_task=False)
    for vqa, options, message in [
        (alpha, {"explanation": "it is"}, "alpha answers before it explains"),
        (beta, {"explanation": "it is", "direct": True}, "no explanation to continue"),
        (beta, {"explanation": "cup " * 50}, "too short for the template"),
        (beta, {"explanation": "it is. Answer: no"}, "separator"),
        (beta, {"candidates": "yes"}, "must be a list"),
        (beta, {"candidates": ["yes", "Yes"]}, "the same answer"),
        (beta, {"candidates": list(map(str, range(5001)))}, "1 to 5000"),
        (beta, {"min_score": 0.5}, "msgen calibrate"),
        (untaught, {"audit": True}, "not trained on"),
        (untaught, {"candidates": ["a", "b"]}, "not trained on"),
        (pipeline(use_pointer=False), {"trace": True}, "no Selector"),
    ]:
        with pytest.raises(ValueError, match=message):
            vqa(PHOTOS[0], QUESTIONS[0], **options)


@pytest.mark.parametrize("settings", [{}, {"vlm": True}, {"order": "alpha"}, {"direct_task": True}], ids=str)
def test_candidates_are_weighed_under_the_direct_task(settings):
    vqa, candidates = pipeline(**settings), ["spoon", "No", "dark red"]
    for photo, question, result in zip(
        PHOTOS, QUESTIONS, vqa(PHOTOS, QUESTIONS, candidates=candidates, batch_size=3), strict=True
    ):
        weights = [sum(probability(vqa, photo, question, form) for form in {text, text.lower()}) for text in candidates]
        expected = dict(zip(candidates, np.divide(weights, sum(weights)), strict=True))
        assert result["candidates"] == pytest.approx(expected, rel=1e-2)
        assert result["answer"] == max(expected, key=expected.get)
        # Random weights never argue for a candidate by themselves.
        assert (result["explanation"] is not None) == ("order" in settings)


def test_an_explanation_stays_when_it_leads_to_the_chosen_candidate(vqa):
    target = vqa.processor.template.encode_target("spoon", "there is no dog", SIZES[0])

    def dictate(ids, scores):
        return scores.index_fill(1, torch.tensor(target[min(ids.shape[1], len(target)) - 1]), 1e4)

    result = vqa(PHOTOS[0], QUESTIONS[0], candidates=["Spoon"], logits_processor=[dictate])
    assert (result["answer"], result["explanation"]) == ("Spoon", "there is no dog")


def test_candidates_follow_a_given_explanation(vqa):
    candidates = [f"cup {number}" for number in range(70)]
    result = vqa(PHOTOS[0], QUESTIONS[0], explanation="there is no dog.", candidates=candidates)
    first, last = (probability(vqa, PHOTOS[0], QUESTIONS[0], candidates[i], "there is no dog") for i in (0, -1))
    assert result["candidates"]["cup 0"] / result["candidates"]["cup 69"] == pytest.approx(first / last, rel=1e-2)
    assert result["explanation"] == "there is no dog"


@pytest.mark.parametrize("settings", [{}, {"vlm": True}, {"order": "alpha"}, {"use_box_labels": False}], ids=str)
def test_a_stream_grows_by_whole_words_and_boxes(settings):
    vqa, seen = pipeline(**settings), {}
    explanation = "the [tea cup](17, 1, 28, 30) is unbelievable. By [a](0, 0, 9, 9) [b](1, 1, 8, 8)"
    target = vqa.processor.template.encode_target("dark brownish", explanation, SIZES[0])

    def dictate(ids, scores):
        return scores.index_fill(1, torch.tensor(target[ids.shape[1] - 1]), 1e4)

    def stream(index, partial):
        seen.setdefault(index, []).append(partial)

    for module in filter(None, [vqa.model.selector]):  # or it would overrule the dictation
        module.register_forward_hook(lambda _, args, out: (out[0] * 0 + sign[0], out[1]))
    sign = [1.0]

    def route(_, args, kwargs):
        if (step := kwargs.get("decoder_selector")) is not None:
            sign[0] = 1.0 if target[step.ids.shape[1] - 1] < vqa.model.config.coordinate_token_id else -1.0

    vqa.model.register_forward_pre_hook(route, with_kwargs=True)
    results = vqa(PHOTOS[0], QUESTIONS, stream=stream, logits_processor=[dictate], batch_size=2, max_new_tokens=90)
    assert list(seen) == [0, 1, 2]
    for result, partials in zip(results, seen.values(), strict=True):
        assert len(result["regions"]) == 3 and len(partials) > 6
        for name in ("answer", "explanation"):
            assert partials[-1][name] == result[name]
            for text in (partial[name] or "" for partial in partials):
                assert re.match(re.escape(text) + r"([\s.]|$)", result[name]) or not text
        assert all(len(find_regions(p["explanation"] or "")) == len(p["regions"]) for p in partials)


def test_a_trace_has_the_selectors_and_the_pointers_own_numbers(vqa):
    trace = vqa(PHOTOS[0], QUESTIONS[0], explanation=f"{EXPLANATIONS[0]}.", trace=True, max_new_tokens=60)["trace"]
    batch = vqa.processor(PHOTOS[0], QUESTIONS[0], "x", EXPLANATIONS[0], return_tensors="pt")
    output = vqa.model(**batch)
    steps = (batch.labels[0] >= vqa.model.config.coordinate_token_id).nonzero()[:, 0]
    assert "".join(step["token"] for step in trace["steps"]).lstrip().startswith("Because the<label> spoon<loc_533>")
    speaker = [step["speaker"] for step in trace["steps"][: steps[-1]]]
    assert speaker == pytest.approx(output.selector_logits[0, : steps[-1]].sigmoid().tolist(), abs=1e-4)
    expected = output.pointer_scores[0, steps].softmax(-1).view(2, 4, -1).mean(1)
    torch.testing.assert_close(torch.tensor(trace["attention"]).flatten(1), expected, atol=1e-4, rtol=0)


def test_each_ability_is_a_flag(checkpoint, tmp_path, capsys):
    PHOTOS[0].save(photo := tmp_path / "photo.png")
    command = ["ask", str(photo), QUESTIONS[0], "--model", str(checkpoint), "--max_new_tokens", "40"]
    command += ["--explanation", "the [cup](1, 2, 30, 20) is red."]
    assert main([*command, "--audit", "--trace", "--candidates", "red", "blue"]) == 0
    text = capsys.readouterr().out
    assert re.match(r"Answer: (red|blue)\nBecause the \[cup\]\(1, 2, 30, 20\) is red\n", text)
    assert all(word in text for word in ("Evidence test:", "%  hidden", "%  blue", "%  <label>"))
    assert main([*command, "--stream"]) == 0
    assert capsys.readouterr().out.startswith("Because the [cup](1, 2, 30, 20) is red\nAnswer: ")
    assert main([*command, "--stream", "--json"]) == 0
    first, *_, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["explanation"], last["calibrated"]) == ("the", False)
