"""Records for the Pointer's own epochs, which read only labels and boxes."""

import dataclasses
import random
from collections.abc import Iterator

from processing_msgen import Region, format_notation

from ..data.annotations import Scene
from ..data.questions import Question, View, area, listing
from .lexicon import PEOPLE, SYNONYMS

MAX_INSTANCES = 2
POINTED_SHARE = 0.3  # of the photos, for boxes that the question gives


def box_questions(scene: Scene, rng: random.Random) -> Iterator[Question]:
    """For each name, its largest things in turn. The second is learned as one that the first has not covered."""
    for name, things in View(scene, 0).by_name.items():
        # Captions must vouch for a kind of person; other synonyms are safe.
        label = name if name in PEOPLE else rng.choice([name, name, name, *SYNONYMS.get(name, ())])
        largest = sorted(things, key=area, reverse=True)[:MAX_INSTANCES]
        named = [dataclasses.replace(thing, name=label) for thing in largest]
        yield Question(scene, "boxes", "What is there?", label, listing(named))
    if scene.things and rng.random() < POINTED_SHARE:
        thing = rng.choice(list(scene.things.values()))
        text = f"What is {format_notation([Region('this', thing.box)])}?"
        yield Question(scene, "boxes", text, thing.name, listing([thing]))
