"""Files of predictions: pairing them with their references, and writing scores and test-server files."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from processing_msgen import parse_notation

from .data.records import Record, first_reference, references
from .data.streaming import reading
from .data.tables import read_rows
from .metrics.answers import answer_score
from .metrics.confidence import confidence_scores, format_confidence
from .metrics.scoring import SCORES
from .tasks import task_of

NAMED_IDS = 20


class Marked(NamedTuple):
    prediction: Record
    record: Record
    score: float
    mark: float  # 1 if it is right


def read_predictions(path: Path) -> Iterator[Record]:
    """Unlike other records, these need no photo or question. Ids are numbered alike by default."""
    for unit, number, row in read_rows(path):
        with reading(f"{path}, {unit} {number}"):
            if "answer" not in row and not row.get("error"):
                raise ValueError(f"'answer' is missing; the fields are {list(row)}")
            if len(references(row, "answer")) > 1 or len(references(row, "explanation")) > 1:
                raise ValueError("a prediction has one answer and at most one explanation")
            parse_notation(first_reference(row, "explanation") or "")
            if row.get("score") is not None:
                row["score"] = float(row["score"])
        yield row | {"id": number if row.get("id") is None else row["id"]}


def check_ids(records: Sequence[Record]) -> None:
    if not records:
        raise ValueError("there are no references")
    if repeated := _repeated(records):
        raise ValueError(_naming("repeated in the references", repeated))


def in_order_of(records: Sequence[Record], predictions: Sequence[Record]) -> list[Record]:
    """The prediction for each record. Scores on a part of the questions would mislead, so every id must be there."""
    check_ids(records)
    by_id, wanted = {str(row["id"]): row for row in predictions}, dict.fromkeys(str(row["id"]) for row in records)
    faults = {
        "missing from the predictions": [key for key in wanted if key not in by_id],
        "repeated in the predictions": _repeated(predictions),
        "unknown to the references": [key for key in by_id if key not in wanted],
    }
    if any(faults.values()):
        raise ValueError("; ".join(_naming(fault, ids) for fault, ids in faults.items() if ids))
    return [by_id[key] for key in wanted]


def marked_answers(predictions: Sequence[Record], records: Sequence[Record]) -> list[Marked]:
    """The answers that have a score. A withheld one is marked by the guess behind it."""
    marked = []
    for prediction, record in zip(predictions, records, strict=True):
        answers = references(record, "answer")
        if prediction.get("score") is not None and task_of(record["question"], answers) == "answer":
            given = first_reference(prediction, "answer") or first_reference(prediction, "withheld") or ""
            marked.append(Marked(prediction, record, prediction["score"], answer_score(given, answers)))
    return marked


def describe_predictions(predictions: Sequence[Record], records: Sequence[Record]) -> dict[str, Any]:
    """How many failed or were withheld, and how good their scores are."""
    marked = [row for row in marked_answers(predictions, records) if 0 <= row.score <= 1]
    confidence = None
    if marked:
        confidence = confidence_scores([row.score for row in marked], [row.mark for row in marked])
        confidence["calibrated"] = all(row.prediction.get("calibrated") is True for row in marked)
    return {
        "failed": sum(bool(row.get("error")) for row in predictions),
        "withheld": sum(row.get("withheld") is not None for row in predictions),
        "confidence": confidence,
    }


def submission(predictions: Iterable[Record], server: str) -> str:
    """The file that GQA's or VQA's test server takes."""
    entries: list[dict[str, Any]] = []
    for row in predictions:
        with reading(f"prediction {row['id']}"):
            if row.get("error"):
                raise ValueError(f"it failed: {row['error']}")
            answer = (first_reference(row, "answer") or "").lower()  # both servers compare letter for letter
            if server == "gqa":
                entries.append({"questionId": str(row["id"]), "prediction": answer})
            else:
                entries.append({"question_id": int(row["id"]), "answer": answer})
    return json.dumps(entries)


def format_scores(scores: dict[str, Any]) -> Iterator[str]:
    """The lines of a table."""

    def line(name: str, score: float, interval: Any, count: int) -> str:
        spread = f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else ""
        return f"{name:<24}{score:>8.2f}  {spread:>18}{count:>9}"

    yield f"{'':<24}{'score':>8}  {'95% interval':>18}{'count':>9}"
    for name in (name for name in SCORES if scores[name] is not None):
        yield line(name, scores[name], scores["intervals"].get(name), scores["counts"][name])
    for name, reason in scores["missing"].items():
        yield f"{name:<24} missing: {reason}"
    for title in (title for title in scores if title.startswith("accuracy_by_") or title.endswith("concept_recall")):
        yield from ("", title, *(line(f"  {name}", **value) for name, value in scores[title].items()))
    if "answers" in scores:
        yield from ("", f"{'answer':<22}{'precision':>10}{'recall':>20}{'count':>9}")
        for name, value in scores["answers"].items():
            precision = "never given" if value["precision"] is None else f"{value['precision']:.2f}"
            yield f"  {name:<18}{precision:>12}{value['recall']:>20.2f}{value['count']:>9}"
        yield "Always answering {answer!r} scores {accuracy:.2f}".format(**scores["majority"])
    if confidence := scores["confidence"]:
        fitted = "Fitted" if confidence["calibrated"] else "Unfitted"
        yield from ("", f"{fitted} scores: {format_confidence(confidence)}")
    if scores["withheld"]:
        yield f"{scores['withheld']} answers were withheld, and count as wrong"
    if scores["failed"]:
        yield f"{scores['failed']} predictions failed, and count as wrong"
    yield from ("", f"settings: {json.dumps(scores['settings']) if scores['settings'] else 'not recorded'}")


def _repeated(records: Iterable[Record]) -> list[str]:
    return [key for key, count in Counter(str(record["id"]) for record in records).items() if count > 1]


def _naming(fault: str, ids: list[str]) -> str:
    names = ", ".join(ids[:NAMED_IDS] + ["..."] * (len(ids) > NAMED_IDS))
    return f"{len(ids)} {'id is' if len(ids) == 1 else 'ids are'} {fault}: {names}"
