"""GQA-REX's explanations, joined to GQA's questions. Both of its forms give a place as `@1` to `@16`."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from processing_msgen import Piece, Region, Size, clip_box, format_notation

from ...metrics.grounding import box_iou
from ..annotations import graph_scenes
from ..records import Record
from ..streaming import json_entries, reading
from .gqa import read_gqa
from .source import Source

LEAKED_IDS = {"1293422": "sidewalk", "2109828": "fence", "1749668": "table", "846582": "helmet"}
LABEL_IOU, UNNAMED = 0.7, "object"

type Graph = tuple[Size, dict[str, Region]]


class _Unusable(Exception):
    """Says why an explanation is left out."""


def read_rex(path: Path, source: Source) -> Iterator[Record]:
    """A question whose explanation is left out stays, so that accuracy is still over all of them."""
    questions, texts = source.needs("questions", "GQA-REX"), dict(json_entries(path))
    with reading(str(path)):
        is_converted = any(re.search(r"#\d", text) for text in texts.values())
    cite = _converted_citer(source.needs("boxes", "converted GQA-REX")) if is_converted else _raw_citer
    graphs = {
        scene.id: ((scene.height, scene.width), {key: Region(t.name, t.box) for key, t in scene.things.items()})
        for scene in graph_scenes(source.needs("scene_graphs", "GQA-REX"))
    }
    total = len(texts)
    for record in read_gqa(questions, source):
        try:
            text, photo = texts.pop(record["id"], ""), Path(record["image"]).stem
            if not text.strip():
                raise _Unusable("GQA-REX has none for the question")
            if "ERROR" in text or "(obj*:scene)" in text:
                raise _Unusable("its program failed")
            if photo not in graphs:
                raise _Unusable("the photo has no scene graph")
            pieces = cite(_plain(text), record["id"], photo, graphs[photo])
            record |= {"explanation": format_notation(pieces), "size": graphs[photo][0]}
        except _Unusable as reason:
            source.leave_out("explanations", str(reason))
        yield record
    if len(texts) == total:
        raise ValueError(f"{path} explains none of the questions in {questions}")
    source.notes.update({"explanations left out (no such question)": len(texts)} if texts else {})


def _plain(text: str) -> str:
    text = re.sub(r"\(obj\*:([^)]*)\)", lambda m: UNNAMED if m[1].strip() == "_" else m[1], text)
    text = re.sub(r"\bnot\(([^)]*)\)", r"not \1", text)
    text = re.sub(r"\((-?[\d.]+),\s*(-?[\d.]+)\)", lambda m: f"@{_cell(m[1]) + 4 * (_cell(m[2]) - 1)}", text)
    text = re.sub(r"(?<![\d:])\d{6,7}\b", lambda m: LEAKED_IDS.get(m[0], m[0]), text)
    return " ".join(re.sub(r"\s*,\s*", ", ", text).split())


def _cell(fraction: str) -> int:
    return min(max(math.ceil(4 * float(fraction)), 1), 4)


def _interleaved(parts: list[str], regions: list[Region | None]) -> list[Piece]:
    """`parts` is a text split around its references."""
    if None in regions:
        raise _Unusable("it cites an object that has no box")
    pieces: list[Any] = list(parts)
    pieces[1::2] = regions
    return pieces


def _raw_citer(text: str, key: str, photo: str, graph: Graph) -> list[Piece]:
    parts = re.split(r"\(obj:([^)]*)\)", text)
    return _interleaved(parts, [graph[1].get(name.strip()) for name in parts[1::2]])


def _converted_citer(boxes: Path) -> Callable[[str, str, str, Graph], list[Piece]]:
    true_objects = None if boxes.is_dir() else dict(json_entries(boxes))

    @functools.lru_cache(100_000)
    def detected(photo: str) -> np.ndarray:
        if not (file := boxes / f"{photo}.npy").is_file():
            raise _Unusable("the photo has no array of boxes")
        return np.load(file)

    def cite(text: str, key: str, photo: str, graph: Graph) -> list[Piece]:
        parts = re.split(r"#(\d+)", text)
        if len(parts) == 1:
            return [text]
        if true_objects is None:
            rows = detected(photo)
            return _interleaved(
                parts, [_named(rows[i], graph) if i < len(rows) else None for i in map(int, parts[1::2])]
            )
        if len(cited := true_objects.get(key, {}).get("roi", [])) != len(parts) // 2:
            raise _Unusable("its indices and its annotated objects differ in number")
        return _interleaved(parts, [graph[1].get(name) for name in cited])

    return cite


def _named(box: np.ndarray, graph: Graph) -> Region:
    """The detector's boxes have no labels, so a scene-graph object that nearly coincides lends its own."""
    size, regions = graph[0], list(graph[1].values())
    x1, y1, x2, y2 = (round(value) for value in clip_box(tuple(box.tolist()), size))
    overlaps = box_iou([(x1, y1, x2, y2)], [region.box for region in regions])[0]
    return Region(regions[overlaps.argmax()].label if (overlaps >= LABEL_IOU).any() else UNNAMED, (x1, y1, x2, y2))
