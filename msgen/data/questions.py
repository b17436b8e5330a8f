"""Grounded questions built from box annotations: where, whether, how many, attribute and relation."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from processing_msgen import Piece, Region

from .annotations import Scene, Thing
from .english import article, be, is_plural, plural

MAX_COUNT = 4
MAX_SIDE_QUESTIONS = 2  # for each photo; the number of pairs grows quadratically
MIDDLE = 0.12  # a centre within this share of the photo from its middle, on both axes
ATTRIBUTES = {
    "What color {be} the {name}?": {
        *("black", "blue", "brown", "gold", "gray", "green", "orange"),
        *("pink", "purple", "red", "silver", "tan", "white", "yellow"),
    },
    "What {be} the {name} made of?": {"brick", "concrete", "glass", "leather", "metal", "plastic", "stone", "wood"},
}
# Left and right are asked from the boxes themselves; the other two make no question.
SKIPPED_PREDICATES = {"to the left of", "to the right of", "of", "with"}


class Question(NamedTuple):
    scene: Scene
    type: str
    text: str
    answer: str
    explanation: list[Piece]


def build_questions(scenes: list[Scene], seed: int = 0, min_area: float = 0.0) -> Iterator[Question]:
    """Yield questions on `scenes`. No explanation cites a box of less than `min_area` of its photo."""
    rng = random.Random(seed)
    views = [View(scene, min_area) for scene in scenes]
    yield from _whether(views, rng)
    for view in views:
        yield from _where(view)
        yield from _how_many(view, rng)
        yield from _attributes(view)
        yield from _relations(view)
        yield from _sides(view, rng)


class View:
    """A scene's things by name, and those that "the X" can refer to."""

    def __init__(self, scene: Scene, min_area: float) -> None:
        self.scene = scene
        self.min_pixels = min_area * scene.width * scene.height
        self.by_name: dict[str, list[Thing]] = defaultdict(list)
        for thing in scene.things.values():
            self.by_name[thing.name].append(thing)
        # Scene graphs label "tree" and "trees" side by side.
        counts = Counter(plural(thing.name) for thing in scene.things.values())
        self.unique = [
            thing
            for thing in scene.things.values()
            if counts[plural(thing.name)] == 1 and thing.name not in scene.crowded and self.is_citable(thing)
        ]

    def is_citable(self, thing: Thing) -> bool:
        return area(thing) >= self.min_pixels


def area(thing: Thing) -> float:
    x1, y1, x2, y2 = thing.box
    return (x2 - x1) * (y2 - y1)


def region(thing: Thing) -> Region:
    return Region(thing.name, thing.box)


def stating(thing: Thing, predicate: str) -> list[Piece]:
    return ["the ", region(thing), f" {be(thing.name)} {predicate}"]


def offset(thing: Thing, scene: Scene) -> tuple[float, float]:
    """How far its centre is to the right of and below the photo's, in shares of the sides."""
    x1, y1, x2, y2 = thing.box
    return (x1 + x2) / 2 / scene.width - 0.5, (y1 + y2) / 2 / scene.height - 0.5


def place_of(thing: Thing, scene: Scene) -> str:
    right, down = offset(thing, scene)
    if max(abs(right), abs(down)) < MIDDLE:
        return "in the middle"
    if abs(right) >= abs(down):
        return "on the right" if right > 0 else "on the left"
    return "at the bottom" if down > 0 else "at the top"


def listing(things: list[Thing]) -> list[Piece]:
    pieces: list[Piece] = []
    for index, thing in enumerate(things):
        pieces += [(" and " if index else f"there {be(thing.name)} ") + article(thing.name), region(thing)]
    return pieces


def _where(view: View) -> Iterator[Question]:
    for thing in view.unique:
        place, text = place_of(thing, view.scene), f"Where {be(thing.name)} the {thing.name}?"
        yield Question(view.scene, "where", text, place.split()[-1], stating(thing, place))


def _whether(views: list[View], rng: random.Random) -> Iterator[Question]:
    """As many "yes" as "no" for each name, so that the question alone does not give the answer away."""
    for name in sorted(set().union(*(view.scene.exhaustive for view in views))):
        largest = ((view, max(view.by_name[name], key=area)) for view in views if name in view.by_name)
        present = [(view.scene, thing) for view, thing in largest if view.is_citable(thing)]
        absent = [view.scene for view in views if name in view.scene.exhaustive and name not in view.by_name]
        count = min(len(present), len(absent))
        text = f"{be(name).capitalize()} there {article(name)}{name}?"
        for scene, thing in rng.sample(present, count):
            yield Question(scene, "whether", text, "yes", listing([thing]))
        for scene in rng.sample(absent, count):
            yield Question(scene, "whether", text, "no", [f"there {be(name)} no {name}"])


def _how_many(view: View, rng: random.Random) -> Iterator[Question]:
    scene = view.scene
    countable = [name for name in sorted(scene.exhaustive) if not is_plural(name)]  # a box of "skis" is not one
    for name in countable:
        things = sorted(view.by_name.get(name, []), key=lambda thing: thing.box)
        # Most counts are 0, and most others 1: thin both out.
        chance = {0: 0.1 / len(countable), 1: 0.3}.get(len(things), 1.0)
        if len(things) > MAX_COUNT or not all(map(view.is_citable, things)) or rng.random() >= chance:
            continue
        explanation = listing(things) or [f"there is no {name}"]
        yield Question(scene, "count", f"How many {plural(name)} are there?", str(len(things)), explanation)


def _attributes(view: View) -> Iterator[Question]:
    for thing, (template, values) in itertools.product(view.unique, ATTRIBUTES.items()):
        if len(found := values.intersection(thing.attributes)) == 1:
            (value,) = found
            text = template.format(be=be(thing.name), name=thing.name)
            yield Question(view.scene, "attribute", text, value, stating(thing, value))


def _relations(view: View) -> Iterator[Question]:
    things = view.scene.things
    for thing in view.unique:
        relations = dict.fromkeys(thing.relations)
        counts = Counter(predicate for predicate, _ in relations)
        for predicate, key in relations:
            if counts[predicate] > 1 or predicate in SKIPPED_PREDICATES or key not in things:
                continue
            if view.is_citable(other := things[key]):
                text = f"What {be(thing.name)} the {thing.name} {predicate}?"
                explanation = [*stating(thing, f"{predicate} the "), region(other)]
                yield Question(view.scene, "relation", text, other.name, explanation)


def _sides(view: View, rng: random.Random) -> Iterator[Question]:
    pairs = [(a, b) for a, b in itertools.permutations(view.unique, 2) if a.box[2] <= b.box[0]]
    for left, right in rng.sample(pairs, min(len(pairs), MAX_SIDE_QUESTIONS)):
        thing, side, other = rng.choice([(left, "left", right), (right, "right", left)])
        text = f"{be(thing.name).capitalize()} the {thing.name} to the left or to the right of the {other.name}?"
        explanation = [*stating(thing, f"to the {side} of the "), region(other)]
        yield Question(view.scene, "relation", text, side, explanation)
