"""The data sets on COCO's photos: captions, referring expressions and VQA v2."""

import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from processing_msgen import Size

from ...tasks import CAPTION, locating
from ..records import Record
from ..streaming import json_events, json_items, reading
from .source import Source, converted


def read_captions(path: Path, source: Source) -> Iterator[Record]:
    """One record for each photo, with all its captions as answers."""
    captions = defaultdict(list)
    for index, entry in enumerate(json_items(path, "annotations")):
        with reading(f"{path}, annotations[{index}]"):
            captions[entry["image_id"]].append(" ".join(entry["caption"].split()))

    def records(_: str, image: Any) -> Iterator[Record]:
        if not (texts := list(filter(None, captions.pop(image["id"], [])))):
            return source.leave_out("photos", "no caption")
        yield {"id": str(image["id"]), "image": image["file_name"], "question": CAPTION, "answer": texts}

    yield from converted(path, enumerate(json_items(path, "images")), records)
    source.notes.update("captions left out (no such photo)" for texts in captions.values() for _ in texts)


class _DataUnpickler(pickle.Unpickler):
    """Without classes or functions, a pickle can only build lists, dictionaries, text and numbers."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def read_refcoco(path: Path, source: Source) -> Iterator[Record]:
    """`refs(unc).p` or the like, with its `instances.json` beside it."""
    with path.open("rb") as file:
        try:
            refs = list(_DataUnpickler(file, encoding="utf-8").load())
        except (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError) as error:
            raise ValueError(f"{path} is not a pickle of plain data: {error}") from error
    with reading(str(instances := path.with_name("instances.json"))):
        images = {i["id"]: (i["file_name"], (i["height"], i["width"])) for i in json_items(instances, "images")}
        boxes = {entry["id"]: entry["bbox"] for entry in json_items(instances, "annotations")}

    def records(_: str, ref: Any) -> Iterable[Record]:
        phrases = [(sentence["sent_id"], sentence["sent"]) for sentence in ref["sentences"]]
        if ref["ann_id"] not in boxes or ref["image_id"] not in images:
            source.notes["phrases left out (not in instances.json)"] += len(phrases)
            return []
        file_name, size = images[ref["image_id"]]  # the ref's own file name has a spurious ending
        return phrase_records(source, phrases, corners(boxes[ref["ann_id"]]), file_name, size, ref["split"])

    return converted(path, enumerate(refs), records)


def corners(xywh: Sequence[float]) -> list[float]:
    x, y, width, height = xywh
    return [x, y, x + width, y + height]


def phrase_records(
    source: Source, phrases: Iterable[tuple[Any, str]], box: Sequence[float], image: str, size: Size | None, split: Any
) -> Iterator[Record]:
    x1, y1, x2, y2 = (round(value, 2) for value in box)
    for key, text in phrases:
        if phrase := " ".join(text.split()):
            yield {"id": str(key), "image": image, **locating(phrase, (x1, y1, x2, y2)), "size": size, "split": split}
        else:
            source.leave_out("phrases", "empty")


def read_vqa(path: Path, source: Source) -> Iterator[Record]:
    """An annotations file, joined to its questions; or a questions file alone, for the test server."""
    votes: dict[int, Record] = {}
    for index, entry in enumerate(json_items(path, "annotations")):
        with reading(f"{path}, annotations[{index}]"):
            votes[entry["question_id"]] = vqa_answers(entry)
    questions, is_labelled = path, bool(votes)
    if is_labelled:
        usual = path.name.replace("_mscoco", "_OpenEnded_mscoco").replace("annotations", "questions")
        if not (questions := source.questions or path.with_name(usual)).is_file() or questions == path:
            raise FileNotFoundError(f"the questions of {path} are not in {questions}; name their file with --questions")
    subset = next((value for prefix, _, value in json_events(questions) if prefix == "data_subtype"), None)
    if subset is None:
        raise ValueError(f"{questions} has no data_subtype, such as val2014, which names its photos")

    def records(_: str, entry: Any) -> Iterator[Record]:
        if is_labelled and entry["question_id"] not in votes:
            return source.leave_out("questions", "no answers")
        image = f"COCO_{subset.replace('-dev', '')}_{entry['image_id']:012d}.jpg"
        record = {"id": str(entry["question_id"]), "image": image, "question": entry["question"]}
        yield record | votes.pop(entry["question_id"], {})

    yield from converted(questions, enumerate(json_items(questions, "questions")), records)
    source.notes.update("answers left out (no such question)" for _ in votes)


def vqa_answers(entry: Any) -> Record:
    """The commonest answer comes first, since that is the one that is trained."""
    answers = [sys.intern(vote["answer"]) for vote in entry["answers"]]
    counts, chosen = Counter(answers), entry.get("multiple_choice_answer")
    answers.sort(key=lambda answer: (-counts[answer], answer != chosen))
    return {"answer": answers} | ({"type": entry["answer_type"]} if entry.get("answer_type") else {})
