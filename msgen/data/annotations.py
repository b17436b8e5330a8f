"""Readers of box annotations: COCO instances and GQA scene graphs."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from processing_msgen import Box, clip_box


@dataclass
class Thing:
    """An annotated object. `relations` pairs a predicate with the key of another thing in the scene."""

    name: str
    box: Box
    attributes: list[str] = field(default_factory=list)
    relations: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Scene:
    """A photo's annotations.

    Attributes:
        exhaustive: Names of which every instance has its own box, so that absence and counts are known.
        crowded: Names known to have more instances than boxes, so that none of them is "the" one.
    """

    id: str
    file_name: str
    width: int
    height: int
    things: dict[str, Thing] = field(default_factory=dict)
    exhaustive: frozenset[str] = frozenset()
    crowded: frozenset[str] = frozenset()

    def add(self, key: str, name: str, xywh: list[float], **details: Any) -> None:
        """Add a thing, clipped to the photo. If nothing of it is left, its name can no longer be counted."""
        if not name.strip():
            raise ValueError(f"an object of photo {self.id} has an empty name")
        x, y, width, height = map(float, xywh)
        x1, y1, x2, y2 = (round(v) for v in clip_box((x, y, x + width, y + height), (self.height, self.width)))
        if x2 > x1 and y2 > y1:
            self.things[key] = Thing(name, (x1, y1, x2, y2), **details)
        else:
            self.mark_crowded(name)

    def mark_crowded(self, name: str) -> None:
        self.crowded |= {name}
        self.exhaustive -= {name}


def read_scenes(path: str | os.PathLike[str]) -> list[Scene]:
    """Read a COCO instances file or a GQA scene graphs file."""
    try:
        data = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    is_coco = isinstance(data, dict) and "annotations" in data
    try:
        return list(_coco_scenes(data) if is_coco else _graph_scenes(data))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        kind = "a COCO instances file" if is_coco else "a COCO instances file or a GQA scene graphs file"
        raise ValueError(f"{path} is not {kind}: {cause}") from error


def _coco_scenes(data: dict[str, Any]) -> Iterator[Scene]:
    names = {category["id"]: category["name"].replace("_", " ").strip() for category in data["categories"]}
    # A category without any box was probably never labelled, so its absence from a photo says nothing.
    labelled = frozenset(names[entry["category_id"]] for entry in data["annotations"])
    scenes = {
        image["id"]: Scene(
            str(image["id"]), image["file_name"], int(image["width"]), int(image["height"]), exhaustive=labelled
        )
        for image in data["images"]
    }
    for index, entry in enumerate(data["annotations"]):
        scene, name = scenes[entry["image_id"]], names[entry["category_id"]]
        if int(entry.get("iscrowd") or 0):
            scene.mark_crowded(name)
        else:
            scene.add(str(index), name, entry["bbox"])
    if data["annotations"] and all(max(map(float, entry["bbox"])) <= 1 for entry in data["annotations"]):
        raise ValueError("its boxes are fractions of the photo's size, not pixels")
    yield from scenes.values()


def _graph_scenes(data: dict[str, Any]) -> Iterator[Scene]:
    for image_id, graph in data.items():
        scene = Scene(image_id, f"{image_id}.jpg", int(graph["width"]), int(graph["height"]))
        for key, entry in graph["objects"].items():
            relations = [(relation["name"], str(relation["object"])) for relation in entry.get("relations", [])]
            xywh = [entry[name] for name in "xywh"]
            scene.add(key, entry["name"], xywh, attributes=entry.get("attributes", []), relations=relations)
        yield scene
