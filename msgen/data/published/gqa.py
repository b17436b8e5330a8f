"""GQA's questions, GQA-OOD and SME."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from processing_msgen import Piece, Region, format_notation

from ..records import Record
from ..streaming import json_entries
from .source import Source, converted


def read_gqa(path: Path, source: Source) -> Iterator[Record]:
    """Only its file's name says whether a GQA-OOD question is of the head or the tail."""
    part = re.fullmatch(r"ood_.*_(head|tail)", path.stem)
    records = converted(path, json_entries(path), functools.partial(gqa_records, source))
    return (record | {"ood": part[1]} for record in records) if part else records


def gqa_records(source: Source, key: str, entry: Any) -> Iterator[Record]:
    record = {"id": key, "image": f"{entry['imageId']}.jpg", "question": entry["question"]}
    if entry.get("answer"):  # the test server's questions have none, and it wants them all
        if entry.get("isBalanced") is False and not source.unbalanced:
            return source.leave_out("questions", "not balanced")
        record["answer"] = entry["answer"]
    if isinstance(types := entry.get("types"), dict):
        form = "open" if types["structural"] == "query" else "binary"
        record |= {"type": types["structural"], "semantic_type": types["semantic"], "form": form}
    if entry.get("ood"):
        record["ood"] = entry["ood"]
    yield record


def read_sme(path: Path, source: Source) -> Iterator[Record]:
    return converted(path, json_entries(path), functools.partial(sme_records, source))


def sme_records(source: Source, key: str, entry: Any) -> Iterator[Record]:
    for record in gqa_records(source, key, entry):
        if (pieces := _sme_explanation(entry["explanation"], entry["boxes"])) is None:
            source.leave_out("explanations", "a [BOX] follows no name that has one")
        yield record | ({"explanation": format_notation(pieces)} if pieces else {})


def _sme_explanation(text: str, boxes: dict[str, Any]) -> list[Piece] | None:
    """Each [BOX] takes the next mention of the longest name before it. The template adds the final full stop."""
    mentions = {"here" if name == "LOC" else name.lower(): list(groups or []) for name, groups in boxes.items()}
    *parts, ending = (text[:1].lower() + text[1:]).strip().removesuffix(".").split("[BOX]")
    pieces: list[Piece] = []
    for part in map(str.rstrip, parts):
        names = [name for name, left in mentions.items() if left and f" {part}".lower().endswith(f" {name}")]
        if not names or not (group := mentions[name := max(names, key=len)].pop(0)):
            return None
        for index, box in enumerate(group):
            x1, y1, x2, y2 = (max(0, value) for value in box)
            pieces += [" and " if index else part[: -len(name)], Region(part[-len(name) :], (x1, y1, x2, y2))]
    return [piece for piece in [*pieces, ending] if piece]
