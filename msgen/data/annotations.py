"""Readers of box annotations: COCO instances and GQA scene graphs."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from processing_msgen import Box, clip_box

from .streaming import json_entries, json_events, json_items, reading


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
    events = json_events(path)
    if next(events)[1] != "start_map":
        raise ValueError(f"{path} is neither COCO instances nor GQA scene graphs, which are JSON objects")
    keys = (value for prefix, event, value in events if (prefix, event) == ("", "map_key"))
    is_coco = not {"annotations", "images", "categories"}.isdisjoint(itertools.islice(keys, 10))
    with reading(f"{path}, read as {'COCO instances' if is_coco else 'GQA scene graphs'}"):
        return list(_coco_scenes(path) if is_coco else graph_scenes(path))


def _coco_scenes(path: str | os.PathLike[str]) -> Iterable[Scene]:
    names, scenes, labelled, largest = {}, {}, set(), 0.0
    for index, category in enumerate(json_items(path, "categories")):
        with reading(f"categories[{index}]"):
            names[category["id"]] = " ".join(category["name"].replace("_", " ").split())
    if not names:
        raise KeyError("categories")
    for index, image in enumerate(json_items(path, "images")):
        with reading(f"images[{index}]"):
            scenes[image["id"]] = Scene(str(image["id"]), image["file_name"], int(image["width"]), int(image["height"]))
    for index, entry in enumerate(json_items(path, "annotations")):
        with reading(f"annotations[{index}]"):
            scene, name = scenes[entry["image_id"]], names[entry["category_id"]]
            labelled.add(name)
            largest = max(largest, *map(float, entry["bbox"]))
            if int(entry.get("iscrowd") or 0):
                scene.crowded.add(name)
            else:
                scene.add(str(index), name, entry["bbox"])
    if labelled and largest <= 1:
        raise ValueError("its boxes are fractions of the photo's size, not pixels")
    # A category without any box was probably never labelled, so its absence from a photo says nothing.
    everywhere = frozenset(labelled)
    for scene in scenes.values():
        scene.exhaustive = everywhere - scene.crowded if scene.crowded else everywhere
    return scenes.values()


def graph_scenes(path: str | os.PathLike[str]) -> Iterator[Scene]:
    for image_id, graph in json_entries(path):
        with reading(f"photo {image_id}"):
            scene = Scene(image_id, f"{image_id}.jpg", int(graph["width"]), int(graph["height"]))
            for key, entry in graph["objects"].items():
                relations = [(relation["name"], str(relation["object"])) for relation in entry.get("relations", [])]
                attributes = [attribute.strip().lower() for attribute in entry.get("attributes", [])]
                xywh = [entry[name] for name in "xywh"]
                scene.add(key, entry["name"].strip(), xywh, attributes=attributes, relations=relations)
        yield scene
