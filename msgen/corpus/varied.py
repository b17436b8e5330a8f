"""Built questions in many wordings, so that a language model learns the tasks and not a few templates."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator

from processing_msgen import Piece, Region, format_notation

from ..data.annotations import Scene, Thing
from ..data.english import article, be, is_plural, plural
from ..data.questions import (
    MAX_COUNT,
    MIDDLE,
    SKIPPED_PREDICATES,
    Question,
    View,
    area,
    listing,
    offset,
    place_of,
    region,
    stating,
)
from .lexicon import CATEGORIES, CATEGORY_OF, COLORS, PEOPLE, QUALITIES, SYNONYMS

MIN_AREA = 0.003
PHOTO = ("photo", "picture", "image")
OPPOSITE = {"left": "right", "right": "left", "top": "bottom", "bottom": "top"}
QUERIES = {
    "color": (
        "What color {be} {it}?",
        "What is the color of {it}?",
        "Which color {be} {it}?",
        "What colour {be} {it}?",
    ),
    "material": ("What {be} {it} made of?", "What material {be} {it} made of?", "Which material makes up {it}?"),
    "size": ("What size {be} {it}?", "How big {be} {it}?"),
    "length": ("How long {be} {it}?",),
    "height": ("How tall {be} {it}?",),
    "shape": ("What shape {be} {it}?", "What is the shape of {it}?"),
    "pose": ("What {be} {it} doing?",),
}
type Built = Iterator[tuple[str, str, list[Piece]]]  # question, answer, explanation


class Vocabulary:
    """What a set of scenes contains, for the names in questions whose answer is no."""

    def __init__(self, scenes: list[Scene]) -> None:
        self.names = [name for scene in scenes for name in scene.names]
        self.objects: dict[str, list[str]] = defaultdict(list)
        for scene in scenes:
            for thing in scene.things.values():
                for predicate, key in thing.relations:
                    if key in scene.things:
                        self.objects[predicate].append(scene.things[key].name)


class Asker:
    """Asks about one scene. Each kind of question is a method that yields every one that it can."""

    def __init__(self, scene: Scene, vocabulary: Vocabulary, rng: random.Random) -> None:
        self.scene, self.view, self.vocabulary, self.rng = scene, View(scene, MIN_AREA), vocabulary, rng
        self.present = {_head(name) for name in [*self.view.by_name, *scene.crowded]}
        if not scene.exhaustive:  # a graph's "bicycle" is also a bike
            for group in ({*map(_head, (name, *others))} for name, others in SYNONYMS.items()):
                self.present |= group if group & self.present else set()
        # The things that a phrase can pick out: those alone of their name, and each of a pair.
        self.subjects = [(thing, "") for thing in self.view.unique]
        for name, things in self.view.by_name.items():
            if len(things) == 2 and name not in scene.crowded and all(map(self.view.is_citable, things)):
                left, right = sorted(things, key=lambda thing: thing.box)
                if offset(right, scene)[0] - offset(left, scene)[0] > 2 * MIDDLE:
                    self.subjects += [(left, " on the left"), (right, " on the right")]

    def ask(self, kind: str, count: float) -> list[Question]:
        """A sample of `count` questions; its fraction is the chance of one more."""
        built = list(getattr(self, kind)())
        size = min(len(built), int(count + self.rng.random()))
        return [Question(self.scene, kind, _capitalised(q), a, why) for q, a, why in self.rng.sample(built, size)]

    def where(self) -> Built:
        for thing in self.view.unique:
            place, verb = place_of(thing, self.scene), be(thing.name)
            text = self._pick(
                f"where {verb} the {thing.name}?", f"where in the {self._photo()} {verb} the {thing.name}?"
            )
            yield text, place.split()[-1], stating(thing, place)

    def side(self) -> Built:
        for thing in self.view.unique:
            for distance, sides in zip(offset(thing, self.scene), (("left", "right"), ("top", "bottom")), strict=True):
                if abs(distance) < MIDDLE or (sides[0] == "top" and self.rng.random() < 0.6):
                    continue
                side, subject = sides[distance > 0], f"{be(thing.name)} {self._describe(thing)}"
                on, at = ("on", "on") if sides[0] == "left" else ("in", "at")
                first, second = self.rng.sample(sides, 2)
                why, of = stating(thing, f"{at} the {side}"), self._pick("", f" of the {self._photo()}")
                part = self._pick("", " side" if on == "on" else " part")
                yield f"{subject} {on} the {first}{part} or {on} the {second}{of}?", side, why
                yield f"{subject} {on} the {first}{part}{of}?", _yes(first == side), why
                if on == "on":
                    yield f"on which side{of} {subject}?", side, why

    def pair(self) -> Built:
        for thing, side, other in self._pairs():
            why = [*stating(thing, f"to the {side} of the "), region(other)]
            subject, asked = f"{be(thing.name)} {self._describe(thing)}", self._pick("left", "right")
            yield f"{subject} to the {asked} or to the {OPPOSITE[asked]} of {self._describe(other)}?", side, why
            yield f"{subject} to the {asked} of {self._describe(other)}?", _yes(asked == side), why

    def whether(self) -> Built:
        largest = [max(things, key=area) for things in self.view.by_name.values()]
        for thing in largest:  # however small: a model that never saw those says no whenever it is unsure
            # Absent names are drawn as often as they occur, so the name alone does not tell the answer.
            absent, second = self._absent(self.vocabulary.names), self._absent(self.vocabulary.names)
            if absent is None or second is None or (thing.name in PEOPLE and self.rng.random() < 0.8):
                continue
            other, none = self.rng.choice(largest), f"there {be(absent)} no {absent}"
            for _ in range(3):
                yield self._existence(thing.name), "yes", listing([thing])
            for _ in range(2):
                yield self._existence(absent), "no", [none]
            mixed = self.rng.sample([thing.name, absent], 2)
            if absent != second and self.rng.random() < 0.6:
                yield self._existence(*mixed), "yes", listing([thing])
                yield self._existence(absent, second), "no", [f"{none} and no {second}"]
            elif other is not thing and self.view.is_citable(other):
                yield self._existence(thing.name, other.name, joint="and"), "yes", listing([thing, other])
                yield self._existence(*mixed, joint="and"), "no", [none]

    def count(self) -> Built:
        for name, things in self.view.by_name.items():
            is_known = name in self.scene.exhaustive and not is_plural(name) and all(map(self.view.is_citable, things))
            if is_known and len(things) <= MAX_COUNT and (len(things) > 1 or self.rng.random() < 0.3):
                ending = self._pick("are there", f"are in the {self._photo()}", "can you see", "are visible")
                why = listing(sorted(things, key=area, reverse=True))
                yield f"how many {plural(name)} {ending}?", str(len(things)), why

    def attribute(self) -> Built:
        for (thing, which), (quality, values) in itertools.product(self.subjects, QUALITIES.items()):
            if len(found := sorted(set(values).intersection(thing.attributes))) != 1:
                continue
            value, verb = found[0], be(thing.name)
            it = f"the {thing.name}{which or self._clause(thing)}"
            wrong = self.rng.choice([v for v in (COLORS if quality == "color" else values) if v != value])
            made = "made of " * (quality == "material")
            why, (first, second) = stating(thing, made + value), self.rng.sample([value, wrong], 2)
            if quality in QUERIES and value != "short":
                yield self._pick(*QUERIES[quality]).format(be=verb, it=it), value, why
            yield f"{verb} {it} {made}{first} or {second}?", value, why
            look = f"{'do' if is_plural(thing.name) else 'does'} {it} {self._pick('look', 'appear to be')}"
            yield f"{self._pick(f'{verb} {it}', look)} {made}{first}?", _yes(first == value), why

    def relation(self) -> Built:
        links = [
            (thing, predicate, self.scene.things[key])
            for thing in self.scene.things.values()
            for predicate, key in dict.fromkeys(thing.relations)
            if key in self.scene.things and predicate not in SKIPPED_PREDICATES
        ]
        objects = Counter((id(thing), predicate) for thing, predicate, _ in links)
        subjects = Counter((predicate, other.name) for _, predicate, other in links)
        for thing, predicate, other in links:
            if not (self.view.is_citable(thing) and self.view.is_citable(other)) or thing.name == other.name:
                continue
            why, verb = [*stating(thing, f"{predicate} the "), region(other)], be(thing.name)
            if subjects[predicate, other.name] == 1:
                who = "who" if thing.name in PEOPLE else self._what(thing)
                yield f"{who} is {predicate} {self._describe(other)}?", thing.name, why
            for which in (which for subject, which in self.subjects if subject is thing):
                it = f"{verb} the {thing.name}{which}"
                if objects[id(thing), predicate] <= 2:
                    yield f"{self._what(other)} {it} {predicate}?", other.name, why
                if predicate.split()[-1] in ("on", "in", "at") and "front" not in predicate:
                    yield f"where {it}?", other.name, why
                if (absent := self._absent(self.vocabulary.objects[predicate])) is not None:
                    denial = stating(thing, f"not {predicate} {article(absent)}{absent}")
                    name, answer, reason = self.rng.choice([(other.name, "yes", why), (absent, "no", denial)])
                    yield f"{it} {predicate} {article(name)}{name}?", answer, reason

    def category(self) -> Built:
        counts = Counter(CATEGORY_OF.get(name) for name in self.view.by_name)
        for thing in self.view.unique:
            if (category := CATEGORY_OF.get(thing.name)) is None or counts[category] > 1:
                continue
            why: list[Piece] = [f"the {category} is {article(thing.name)}", region(thing)]
            ending = self._pick("is this", "is it", "is shown", f"is in the {self._photo()}")
            called = f"what is {self._pick('the', 'this')} {category} called?"
            yield self._pick(f"{self._what(thing, 1)} {ending}?", called), thing.name, why
            if (wrong := self._absent(list(CATEGORIES[category]))) is not None:
                choices = " or ".join(article(name) + name for name in self.rng.sample([thing.name, wrong], 2))
                yield f"{self._what(thing, 1)} is it, {choices}?", thing.name, why
            for _, side, other in (pair for pair in self._pairs() if pair[0] is thing):
                text = f"{self._what(thing, 1)} is to the {side} of {self._describe(other)}?"
                yield text, thing.name, [*stating(thing, f"to the {side} of the "), region(other)]

    def pointed(self) -> Built:
        for thing in filter(self.view.is_citable, self.scene.things.values()):
            this = format_notation([Region(self._pick("this", "this", "that", "this object"), thing.box)])
            why: list[Piece] = [
                f"{'these are' if is_plural(thing.name) else 'this is'} {article(thing.name)}",
                region(thing),
            ]
            yield self._pick(f"what is {this}?", f"what is {this} called?"), thing.name, why
            if len(colors := sorted(set(COLORS).intersection(thing.attributes))) == 1:
                yield self._pick(*QUERIES["color"]).format(be="is", it=this), colors[0], stating(thing, colors[0])

    def which(self) -> Built:
        for thing, which in self.subjects:
            if which:
                place = place_of(thing, self.scene)
                yield f"where {be(thing.name)} the {thing.name}{which}?", place.split()[-1], stating(thing, place)

    def _pairs(self) -> Iterator[tuple[Thing, str, Thing]]:
        for left, right in itertools.permutations(self.view.unique, 2):
            (x1, _, x2, _), (other_x1, _, other_x2, _) = left.box, right.box
            if (x1 + x2) / 2 < other_x1 and x2 < (other_x1 + other_x2) / 2:
                yield from ((left, "left", right), (right, "right", left))

    def _describe(self, thing: Thing) -> str:
        quality = f"{self.rng.choice(thing.attributes)} " if thing.attributes and self.rng.random() < 0.3 else ""
        return f"the {quality}{thing.name}"

    def _clause(self, thing: Thing) -> str:
        """Sometimes a relation that the question does not need, as people add."""
        links = [(predicate, key) for predicate, key in thing.relations if key in self.scene.things]
        if not links or self.rng.random() < 0.65:
            return ""
        predicate, key = self.rng.choice(links)
        that = "" if predicate in ("of", "with") else self._pick("", f"that {be(thing.name)} ")
        return f" {that}{predicate} the {self.scene.things[key].name}"

    def _what(self, thing: Thing, chance: float = 0.5) -> str:
        if thing.name not in CATEGORY_OF or self.rng.random() >= chance:
            return "what"
        return f"{self._pick('what', 'which')} {self._pick('', 'kind of ', 'type of ')}{CATEGORY_OF[thing.name]}"

    def _existence(self, *names: str, joint: str = "or") -> str:
        where = self._pick("", "", f" in {self._pick('the', 'this')} {self._photo()}")
        one, many = (f" {joint} ".join(forms) for forms in ([article(n) + n for n in names], map(plural, names)))
        if joint == "and":
            return self._pick(f"are there both {many}", f"do you see both {one}") + where + "?"
        there = f"{be(names[0])} there {one}"
        return (
            self._pick(there, there, f"are there any {many}", f"do you see {one}", f"do you see any {many}")
            + where
            + "?"
        )

    def _absent(self, names: list[str]) -> str | None:
        """On a scene graph this is a guess, as it is in GQA's own questions, so people are never called absent."""
        for name in self.rng.choices(names, k=20) if names else []:
            is_known = name in self.scene.exhaustive if self.scene.exhaustive else _head(name) not in map(_head, PEOPLE)
            if is_known and _head(name) not in self.present:
                return name
        return None

    def _photo(self) -> str:
        return self._pick(*PHOTO)

    def _pick(self, *choices: str) -> str:
        return self.rng.choice(choices)


def _head(name: str) -> str:
    """One form for "racket", "rackets" and "tennis racket"."""
    return plural(name).split()[-1]


def _yes(truth: bool) -> str:
    return "yes" if truth else "no"


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
