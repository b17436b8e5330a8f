"""Scores, against pycocoevalcap, rasters and worked cases."""

import json
import random
import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from msgen.metrics import Placeholders, answer_score, box_iou, score_predictions, union_iou
from msgen.metrics.concepts import read_concepts
from msgen.metrics.grounding import union_ious
from msgen.metrics.intervals import estimate
from msgen.metrics.modules import Accuracy, Grounding, TextScores
from msgen.metrics.text import Corpus, bleu
from msgen.metrics.tokens import tokenize
from msgen.tasks import CAPTION, locating
from processing_msgen import parse_notation

CUP, SPOON = "[cup](0, 0, 10, 10)", "[spoon](20, 0, 30, 10)"


def ours(predictions, references):
    corpus = Corpus([text.split() for text in predictions], [[text.split() for text in group] for group in references])
    return [bleu(corpus.bleu_counts().sum(0)), corpus.rouge_l().mean(), corpus.cider().mean()]


def scored(predictions, references, field="explanation", **options):
    records = [{"id": index, "image": index, field: text} for index, text in enumerate(references)]
    return score_predictions([{field: text} for text in predictions], records, java=(), **options)


@pytest.mark.parametrize("seed", range(8))
def test_text_scores_equal_pycocoevalcaps(seed):
    rng = random.Random(seed)

    def sentence(shortest):
        return " ".join(rng.choices("abcde"[: 2 + seed % 4], k=rng.randint(shortest, 3 + 3 * seed)))

    predictions = [sentence(0) for _ in range(30)]
    references = [[sentence(1) for _ in range(rng.randint(1, 4))] for _ in predictions]
    sides = dict(enumerate(references)), {index: [text] for index, text in enumerate(predictions)}
    expected = [Bleu(4).compute_score(*sides, verbose=0)[0][3], *(s().compute_score(*sides)[0] for s in (Rouge, Cider))]
    assert ours(predictions, references) == pytest.approx(expected, abs=1e-9)


def test_the_published_example_from_its_tokens_and_from_raw_text(real_data):
    folder = real_data / "samples/coco-caption"
    expected, tokens, results, annotations = (
        json.loads((folder / f"{name}.json").read_bytes())
        for name in (
            "expected_scores",
            "ptb_tokenized",
            "captions_val2014_fakecap_results",
            "captions_val2014_subset1000",
        )
    )
    wanted = [expected[name] for name in ("Bleu_4", "ROUGE_L", "CIDEr")]
    keys = list(tokens["references"])
    found = ours([tokens["candidates"][key][0] for key in keys], [tokens["references"][key] for key in keys])
    assert found == pytest.approx(wanted, abs=1e-6)

    captions = defaultdict(list)
    for entry in annotations["annotations"]:
        captions[entry["image_id"]].append(entry["caption"])
    records = [{"image": r["image_id"], "question": CAPTION, "answer": captions[r["image_id"]]} for r in results]
    scores = score_predictions([{"answer": result["caption"]} for result in results], records, java=["meteor"])
    assert [scores[name] / 100 for name in ("bleu4", "rouge_l", "cider")] == pytest.approx(wanted, abs=1e-3)
    assert scores["meteor"] == (pytest.approx(100 * expected["METEOR"], abs=0.1) if shutil.which("java") else None)
    assert scores["accuracy"] is None


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("#21 is at @11", "# 21 is at @ 11"),
        ("[BOX] (5, 6) <bin_12>", "-lsb- box -rsb- -lrb- 5 6 -rrb- <bin_12>"),
        ('A man\'s T-shirt, "red"; it can’t fit...', "a man 's t-shirt red it ca n't fit"),
        ("1,000 people at 10:30 in the U.S. cannot -- 3.5%", "1,000 people at 10:30 in the u.s. can not 3.5 %"),
    ],
)
def test_tokens_are_stanfords(text, tokens):
    assert tokenize(text) == tokens.split()


@pytest.mark.parametrize(
    ("prediction", "options", "expected"),
    [
        (f"{SPOON} by [mug](0, 0, 10, 9)", {}, "#2 by #1"),
        (f"[cup](0, 0, 10, 4) by {SPOON}", {}, "#3 by #2"),
        (f"[cup](0, 0, 10, 4) by {SPOON}", {"min_iou": 0.3}, "#1 by #2"),
        ("[cup](50, 50, 60, 60) by [spoon](21, 0, 30, 10)", {"min_iou": 0}, "#1 by #2"),
        (f"[cup](0, 0, 10, 8) by {CUP}", {}, "#3 by #1"),
        (f"{CUP} by {CUP}", {}, "#1 by #1"),
        (f"{CUP} by it", {"keep_labels": True, "placeholder": "[BOX]"}, "cup [BOX] by it"),
    ],
)
def test_a_box_takes_its_partners_number(prediction, options, expected):
    text, _ = Placeholders(**options)(parse_notation(prediction), [parse_notation(f"{CUP} by {SPOON}")])
    assert text.split() == expected.split()


def test_matching_is_for_the_best_total_and_spans_references():
    # Taken greedily, the first box would claim the second's only partner.
    prediction = parse_notation("[a](0, 0, 10, 9) [b](0, 0, 10, 13)")
    references = [parse_notation(text) for text in ("[x](0, 0, 10, 10) [y](0, 0, 10, 6)", "[y](0, 0, 10, 6) too")]
    text, texts = Placeholders()(prediction, references)
    assert [side.split() for side in (text, *texts)] == [["#2", "#1"], ["#1", "#2"], ["#2", "too"]]


corner = st.tuples(*[st.integers(0, 10)] * 4).map(lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3]))


def painted_iou(*sides):
    masks = np.zeros((2, 20, 20), bool)
    for mask, boxes in zip(masks, sides, strict=True):
        for x1, y1, x2, y2 in boxes:
            mask[y1:y2, x1:x2] = True
    return masks.all(0).sum() / max(1, masks.any(0).sum())


@given(st.lists(st.tuples(st.lists(corner, max_size=3), st.lists(corner, min_size=1, max_size=3)), min_size=1))
def test_overlaps_equal_those_of_painted_masks(pairs):
    assert union_ious(pairs).tolist() == pytest.approx([painted_iou(*pair) for pair in pairs])
    first, second = pairs[0]
    assert union_iou(first, second) == pytest.approx(painted_iou(first, second))
    assert box_iou(first, second).ravel().tolist() == pytest.approx(
        [painted_iou([a], [b]) for a in first for b in second]
    )


def test_every_reference_box_counts_and_an_unexplained_row_scores_zero():
    scores = scored([f"a {SPOON}", None, "no"], [f"{CUP} and {SPOON}", CUP, "there is none"])
    assert (scores["union_iou"], scores["matched_iou"], scores["counts"]["union_iou"]) == (25, 25, 2)
    assert scores["counts"]["cider"] == 3


def test_what_cannot_be_computed_is_missing_with_its_reason(monkeypatch):
    scores = scored([None, None], [CUP, SPOON])
    assert {scores[name] for name in ("accuracy", "bleu4", "cider", "union_iou", "meteor")} == {None}
    assert scores["missing"]["union_iou"] == scores["missing"]["bleu4"] == "no prediction has an explanation"
    assert scored([CUP], [CUP])["cider"] is None
    monkeypatch.setenv("PATH", "")
    result = TextScores().compute(predictions=["a b", "c"], references=["a b", "c"])
    assert (result["meteor"], result["spice"], result["rouge_l"]) == (None, None, 100)
    assert result["missing"] == {"meteor": "it needs Java", "spice": "it needs Java"}


def test_a_java_program_that_fails_is_reported(tmp_path, monkeypatch):
    (tmp_path / "java").write_text("#!/bin/sh\nwhile read line; do echo broken; done\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = TextScores().compute(predictions=["a"], references=["a"], java=["meteor"])
    assert result["missing"]["meteor"].startswith("its Java program failed")


@pytest.mark.parametrize(("votes", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_soft_accuracy_by_the_number_of_votes(votes, score):
    assert answer_score("red", ["red"] * votes + ["blue"] * (10 - votes)) == pytest.approx(score)


@pytest.mark.parametrize(
    ("answer", "vote", "is_same"),
    [
        *[("Two.", "2", True), ("the t-shirt", "t shirt", True), ("dont", "don't", True), ("1,000", "1000", True)],
        *[("none", "zero", True), ("2.5", "25", False), ("its", "it's", False), ("10:30", "10 30", False)],
    ],
)
def test_vqa_normalises_only_when_people_disagree(answer, vote, is_same):
    assert answer_score(answer, [vote] * 9 + ["other"]) == is_same
    assert answer_score(answer, [vote] * 10) == 0


def test_a_blank_vote_is_a_vote():
    assert scored(["b"], [["a"] * 8 + ["b", ""]], "answer")["accuracy"] == pytest.approx(30)


def test_a_small_set_of_answers_gets_precision_recall_and_the_majority():
    scores = scored(["ok", "OK.", "worn", "ok", "rust"], ["ok", "ok", "ok", "worn", "cut"], "answer")
    assert scores["accuracy"] == 40
    assert scores["majority"] == {"answer": "ok", "accuracy": 60}
    assert scores["answers"]["ok"] == pytest.approx({"precision": 200 / 3, "recall": 200 / 3, "count": 3})
    assert scores["answers"]["cut"] == {"precision": None, "recall": 0, "count": 1}
    assert "answers" not in scored(["1"] * 21, list(map(str, range(21))), "answer")


def test_located_phrases_are_scored_by_their_box_alone():
    records = [{"image": "a", **locating("left mug", (0, 0, 10, 10))}] * 3
    boxes = ("[x](0, 0, 10, 5)", f"[x](0, 0, 10, 4.9) {CUP}", "nowhere")
    scores = score_predictions([{"answer": "here", "explanation": text} for text in boxes], records)
    assert (scores["box_accuracy"], scores["accuracy"], scores["cider"]) == (pytest.approx(100 / 3), None, None)


def test_intervals_are_as_wide_as_the_number_of_photos_allows():
    outcomes = np.arange(400) % 2
    alone = estimate(outcomes, range(400), 2000)
    assert alone.interval == pytest.approx([50 - 1.96 * 2.5, 50 + 1.96 * 2.5], abs=0.5)
    repeated = estimate(outcomes.repeat(10), np.arange(400).repeat(10), 2000)
    assert (repeated.interval, repeated.count) == (pytest.approx(alone.interval), 4000)
    assert estimate(outcomes, [0] * 400, 2000).interval is None


def test_concept_recall_by_rexs_rule_and_by_whole_words():
    concepts = {"0": [("top", "relation"), ("light blue", "color")], "1": [("red", "color")]}
    scores = scored(["the [laptop](0, 0, 5, 5) is light blue", "it is green"], [CUP, CUP], concepts=concepts)
    for rule, relation in (("concept_recall", 100), ("whole_word_concept_recall", 0)):
        assert {name: value["score"] for name, value in scores[rule].items()} == {"color": 50, "relation": relation}


def test_the_published_concept_list(real_data):
    counts = Counter(
        category for pairs in read_concepts(real_data / "samples/gqa-rex").values() for _, category in pairs
    )
    assert (counts["color"], counts["relation"], counts["sportActivity"], len(counts)) == (12442, 751, 191, 8)


def test_the_evaluate_classes_accumulate_batches():
    accuracy = Accuracy()
    accuracy.add_batch(predictions=["red"], references=[["red"] * 2 + ["blue"] * 8])
    accuracy.add(prediction="Cup", reference=["mug", "cup"])
    assert accuracy.compute() == {"accuracy": pytest.approx(80)}
    found = Grounding().compute(predictions=["[a](0, 0, 20, 10)"], references=[f"{CUP} [b](10, 0, 20, 10)"])
    assert found == {"union_iou": 100, "matched_iou": 25}
    sides = {"predictions": ["[mug](0, 0, 10, 10)"], "references": [CUP], "java": ()}
    assert [round(TextScores().compute(**sides, keep_labels=keep)["rouge_l"]) for keep in (False, True)] == [100, 67]
