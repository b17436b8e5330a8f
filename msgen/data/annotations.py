"""Readers of box annotations: COCO instances and GQA scene graphs."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
    crowded: set[str] = field(default_factory=set)

    @property
    def names(self) -> list[str]:
        """The names of its things, each once, sorted."""
        return sorted({thing.name for thing in self.things.values()})

    def add(self, key: str, name: str, xywh: list[float], **details: Any) -> None:
        """Add a thing, clipped to the photo. If nothing of it is left, its name can no longer be counted."""
        if not name:
            raise ValueError("an object has an empty name")
        x, y, width, height = map(float, xywh)
        x1, y1, x2, y2 = (round(v) for v in clip_box((x, y, x + width, y + height), (self.height, self.width)))
        if x2 > x1 and y2 > y1:
            self.things[key] = Thing(name, (x1, y1, x2, y2), **details)
        else:
            self.crowded.add(name)


def read_scenes(path: str | os.PathLike[str]) -> list[Scene]:
    """Read a COCO instances file or a GQA scene graphs file."""
    try:
        data = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise ValueError(f"{path} is neither COCO instances nor GQA scene graphs, which are JSON objects")
    is_coco = "annotations" in data or "images" in data
    with _reading(f"{path}, read as {'COCO instances' if is_coco else 'GQA scene graphs'}"):
        return list(_coco_scenes(data) if is_coco else _graph_scenes(data))


@contextmanager
def _reading(place: str) -> Iterator[None]:
    """Say where a field is missing or of the wrong kind."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise ValueError(f"{place}: {error}" + " is missing" * isinstance(error, KeyError)) from error


def _coco_scenes(data: dict[str, Any]) -> Iterable[Scene]:
    names, scenes, labelled = {}, {}, set()
    for index, category in enumerate(data["categories"]):
        with _reading(f"categories[{index}]"):
            names[category["id"]] = " ".join(category["name"].replace("_", " ").split())
    for index, image in enumerate(data["images"]):
        with _reading(f"images[{index}]"):
            scenes[image["id"]] = Scene(str(image["id"]), image["file_name"], int(image["width"]), int(image["height"]))
    for index, entry in enumerate(data["annotations"]):
        with _reading(f"annotations[{index}]"):
            scene, name = scenes[entry["image_id"]], names[entry["category_id"]]
            labelled.add(name)
            if int(entry.get("iscrowd") or 0):
                scene.crowded.add(name)
            else:
                scene.add(str(index), name, entry["bbox"])
    if data["annotations"] and all(max(map(float, entry["bbox"])) <= 1 for entry in data["annotations"]):
        raise ValueError("its boxes are fractions of the photo's size, not pixels")
    # A category without any box was probably never labelled, so its absence from a photo says nothing.
    everywhere = frozenset(labelled)
    for scene in scenes.values():
        scene.exhaustive = everywhere - scene.crowded if scene.crowded else everywhere
    return scenes.values()


def _graph_scenes(data: dict[str, Any]) -> Iterator[Scene]:
    for image_id, graph in data.items():
        with _reading(f"photo {image_id}"):
            scene = Scene(image_id, f"{image_id}.jpg", int(graph["width"]), int(graph["height"]))
            for key, entry in graph["objects"].items():
                relations = [(relation["name"], str(relation["object"])) for relation in entry.get("relations", [])]
                attributes = [attribute.strip().lower() for attribute in entry.get("attributes", [])]
                xywh = [entry[name] for name in "xywh"]
                scene.add(key, entry["name"].strip(), xywh, attributes=attributes, relations=relations)
        yield scene
