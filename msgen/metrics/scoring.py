"""All scores of a set of predictions."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from processing_msgen import Box, Piece, Region, parse_notation

from ..data.records import first_reference, references
from ..tasks import task_of
from .answers import VQA_ANSWERS, answer_score, per_answer
from .concepts import Concepts, recalled
from .grounding import box_iou, matched_iou, union_ious
from .intervals import RESAMPLES, Estimate, estimate
from .java import JAVA_SCORES, Unavailable, java_score
from .placeholders import Placeholders
from .text import Corpus, bleu
from .tokens import tokenize

TEXT_SCORES = ("bleu4", "meteor", "rouge_l", "cider", "spice")
BOX_SCORES = ("union_iou", "matched_iou", "box_accuracy")
SCORES = ("accuracy", *TEXT_SCORES, *BOX_SCORES)
GROUP_FIELDS = ("type", "semantic_type", "form", "ood")

type Outcomes = dict[str, Estimate | str]  # a score, or why it is missing


class _Row(NamedTuple):
    reference: Mapping[str, Any]
    task: str
    photo: int
    answer: str
    answers: list[str]
    explanation: list[Piece]
    explanations: list[list[Piece]]


def score_predictions(
    predictions: Sequence[Mapping[str, Any]],
    records: Sequence[Mapping[str, Any]],
    placeholders: Placeholders | None = None,
    concepts: Concepts | None = None,
    by: Sequence[str] = GROUP_FIELDS,
    java: Collection[str] = JAVA_SCORES,
    resamples: int = RESAMPLES,
) -> dict[str, Any]:
    """Score each prediction against the record in the same place.

    Args:
        by: Accuracy is also given for each value of these fields.
        java: Which of METEOR and SPICE to try.
        resamples: Of the bootstrap; 0 gives no intervals.

    Returns:
        Each of `SCORES`, times 100, or `None` with its reason under `missing`; their `intervals` and `counts`; and the
        breakdowns that apply.
    """
    placeholders, rows = placeholders or Placeholders(), _rows(predictions, records)
    answered = [row for row in rows if row.task == "answer" and row.answers]
    marks = [answer_score(row.answer, row.answers) for row in answered]
    outcomes: Outcomes = {"accuracy": _mean(marks, answered, resamples) if marks else "no reference has an answer"}
    # A model that only answers has no explanations to score. One that skips a few loses on those.
    explains = any(row.explanation for row in rows)
    outcomes |= _text_scores(rows, explains, placeholders, java, resamples) | _box_scores(rows, explains, resamples)
    found = {name: value for name in SCORES if isinstance(value := outcomes[name], Estimate)}

    groups: dict[tuple[str, str], list[tuple[Any, _Row]]] = defaultdict(list)
    for mark, row in zip(marks, answered, strict=True):
        for field in by:
            if row.reference.get(field) is not None:
                groups[f"accuracy_by_{field}", str(row.reference[field])].append((mark, row))
    for row in rows if concepts and explains else ():
        text = "".join(piece if isinstance(piece, str) else f" {piece.label} " for piece in row.explanation)
        for rule, category, hit in recalled(text, (concepts or {}).get(str(row.reference.get("id")), [])):
            groups[rule, category].append((hit, row))
    breakdowns: dict[str, dict[str, Any]] = defaultdict(dict)
    for (title, value), members in sorted(groups.items()):
        hits, owners = zip(*members, strict=True)
        breakdowns[title][value] = vars(_mean(hits, owners, resamples))
    missing = {name: outcomes[name] for name in SCORES if name not in found}
    if concepts is not None and "concept_recall" not in breakdowns:
        missing["concept_recall"] = "no explained prediction has an id that the concept list knows"
    return {
        **{name: found[name].score if name in found else None for name in SCORES},
        "missing": missing,
        "intervals": {name: value.interval for name, value in found.items() if value.interval},
        "counts": {name: value.count for name, value in found.items()},
        **breakdowns,
        **per_answer([row.answer for row in answered], [row.answers for row in answered]),
        "text_rule": dataclasses.asdict(placeholders),
    }


def _rows(predictions: Sequence[Mapping[str, Any]], records: Sequence[Mapping[str, Any]]) -> list[_Row]:
    rows, photos = [], dict[str, int]()
    for prediction, record in zip(predictions, records, strict=True):
        answers, photo = references(record, "answer"), photos.setdefault(str(record.get("image")), len(photos))
        if isinstance(votes := record.get("answer"), list) and len(votes) == VQA_ANSWERS and answers:
            answers += [""] * (VQA_ANSWERS - len(answers))  # a blank vote is still a vote
        prediction = {} if prediction.get("error") else prediction
        given = first_reference(prediction, "answer") or ""
        reason = parse_notation(first_reference(prediction, "explanation") or "")
        reasons = [parse_notation(text) for text in references(record, "explanation")]
        rows.append(_Row(record, task_of(record.get("question", ""), answers), photo, given, answers, reason, reasons))
    return rows


def _mean(values: Any, rows: Sequence[_Row], resamples: int) -> Estimate:
    return estimate(values, [row.photo for row in rows], resamples)


def _text_scores(
    rows: list[_Row], explains: bool, placeholders: Placeholders, java: Collection[str], resamples: int
) -> Outcomes:
    """Of captions and explanations. A located phrase is only copied from its question, so it is left out."""
    written = [r for r in rows if (r.answers if r.task == "caption" else r.task == "answer" and r.explanations)]
    if not (scored := [row for row in written if explains or row.task == "caption"]):
        return dict.fromkeys(TEXT_SCORES, "no prediction has an explanation" if written else "no reference has text")
    texts = [
        (row.answer, row.answers) if row.task == "caption" else placeholders(row.explanation, row.explanations)
        for row in scored
    ]
    ours, theirs = [tokenize(text) for text, _ in texts], [list(map(tokenize, group)) for _, group in texts]
    corpus = Corpus(ours, theirs)
    outcomes: Outcomes = {
        "bleu4": estimate(corpus.bleu_counts(), [row.photo for row in scored], resamples, bleu),
        "rouge_l": _mean(corpus.rouge_l(), scored, resamples),
        "cider": _mean(corpus.cider(), scored, resamples) if len(scored) > 1 else "its weights need two or more texts",
    }
    for name in JAVA_SCORES:
        try:
            outcomes[name] = (
                Estimate(100 * java_score(name, ours, theirs), None, len(ours)) if name in java else "it was skipped"
            )
        except Unavailable as reason:
            outcomes[name] = str(reason)
    return outcomes


def _box_scores(rows: list[_Row], explains: bool, resamples: int) -> Outcomes:
    """Against whichever reference explanation is nearest."""
    pairs: list[tuple[list[Box], list[Box]]] = []
    owners, firsts = [], []
    for row in rows:
        if groups := list(filter(None, map(_boxes, row.explanations))):
            firsts.append(len(pairs))
            owners.append(row)
            pairs += [(_boxes(row.explanation), group) for group in groups]
    if not (pairs and explains):
        return dict.fromkeys(BOX_SCORES, "no prediction has an explanation" if pairs else "no reference has a box")
    overlaps = {"union_iou": union_ious(pairs), "matched_iou": np.array([matched_iou(*pair) for pair in pairs])}
    outcomes: Outcomes = {
        name: _mean(np.maximum.reduceat(values, firsts), owners, resamples) for name, values in overlaps.items()
    }
    located = [(pairs[first], row) for first, row in zip(firsts, owners, strict=True) if row.task == "locate"]
    hits = [(box_iou(ours[:1], theirs[:1]) >= 0.5).any() for (ours, theirs), _ in located]
    found = _mean(hits, [row for _, row in located], resamples) if hits else "no reference locates a phrase"
    return outcomes | {"box_accuracy": found}


def _boxes(pieces: list[Piece]) -> list[Box]:
    return [piece.box for piece in pieces if isinstance(piece, Region)]
