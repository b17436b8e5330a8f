"""Free sentences, such as captions, with their nouns matched to boxes."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from processing_msgen import Piece, Region

from ..data.annotations import Scene, Thing
from ..data.english import be, is_plural, plural
from ..data.questions import Question, area
from .lexicon import AFTER_NOUN, PEOPLE, SYNONYMS

DOMINANCE = 3  # "the man" is the largest person, if he is this many times the area of the next
NOT_ACTIONS = ("wearing", "having", "being", "getting", "taking", "doing", "holding")  # no answer by themselves
# Not "no dog", "made of glass" or "pizza box".
_NOT_AFTER = r"(?<![\w-])(?<!\bno )(?<!\bnot )(?<!not a )(?<!not an )(?<!made of )"
_NOUN_END = rf"(?=$|[^\w -]| (?:{'|'.join(AFTER_NOUN)}|\w+ing|says|looks)\b)"
_ACTION = re.compile(
    rf"(?:an?|the) (?:\w+ ){{0,2}}?(?P<who>{'|'.join(PEOPLE)}) "
    r"(?:that |who )?(?:is )?(?P<verb>(?!during)\w+ing) (?P<rest>[a-z -]+)"
)
# Its verb is followed by no subject, so the answer is the subject.
_ASKS_SUBJECT = re.compile(
    r"(?:who|(?:what|which)(?: (?!is |are |do |does )\w+){0,4})(?: is| are|'s) "
    r"(?P<state>(?:\w+ing|\w+ed|made|on|in|at|to|under|behind|near|next|above|below|beside)\b.*)\?"
    r"|who (?P<action>(?!is |does )\w+s .*)\?"
)


def mentions(text: str, word: str) -> bool:
    return re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE) is not None


def find_nouns(sentence: str) -> list[str]:
    """The words that make a phrase with an article or a possessive alone."""
    return re.findall(rf"\b(?:an?|the|his|her|their|some) ([a-z]{{3,}}){_NOUN_END}", sentence.lower())


def restate(question: str, answer: str) -> str | None:
    """From "Who is wearing a cap?" and "woman": "the woman is wearing a cap". Only if the subject is asked for."""
    if (match := _ASKS_SUBJECT.fullmatch(question.lower())) is None or " or " in question:
        return None
    if match["state"]:
        return f"the {answer} {be(answer)} {match['state']}"
    return None if is_plural(answer) else f"the {answer} {match['action']}"


def nameable(scene: Scene) -> dict[str, Thing]:
    """The thing that each noun can only mean, synonyms included."""
    by_name: dict[str, list[Thing]] = {}
    for thing in sorted(scene.things.values(), key=area, reverse=True):
        by_name.setdefault(thing.name, []).append(thing)
    named = {
        name: first
        for name, (first, *others) in by_name.items()
        if name not in scene.crowded and (not others or area(first) >= DOMINANCE * area(others[0]))
    }
    synonyms = {word: thing for name, thing in named.items() for word in SYNONYMS.get(name, ()) if word not in by_name}
    return synonyms | named


def ground(sentence: str, things: dict[str, Thing]) -> list[Piece]:
    """Give a box to the first mention of each thing."""
    pieces: list[Piece] = []
    start, cited = 0, set()
    nouns = "|".join(map(re.escape, sorted(things, key=len, reverse=True))) or "(?!)"
    for match in re.finditer(f"{_NOT_AFTER}(?:{nouns}){_NOUN_END}", sentence):
        if (box := things[match[0]].box) not in cited:
            pieces += [sentence[start : match.start()], Region(match[0], box)]
            start = match.end()
            cited.add(box)
    return [piece for piece in [*pieces, sentence[start:]] if piece]


def with_caption_names(scene: Scene, captions: Iterable[str]) -> Scene:
    """Call each thing what most of its captions call it: "woman" for a person. Absence is then no longer known."""
    captions, things = list(captions), nameable(scene)
    renamed = {}
    for key, thing in scene.things.items():
        votes = {word: sum(mentions(text, word) for text in captions) for word in things if things[word] is thing}
        best = max(votes, key=votes.__getitem__, default=thing.name)
        # Two captions must agree, and none may speak of several.
        is_sure = votes.get(best, 0) >= 2 and not any(mentions(text, plural(best)) for text in captions)
        renamed[key] = dataclasses.replace(thing, name=best) if is_sure and not is_plural(best) else thing
    # What is left of a renamed class would pass for "the person", or for the largest one.
    old = {thing.name for key, thing in scene.things.items() if renamed[key].name != thing.name}
    renamed = {key: thing for key, thing in renamed.items() if thing.name not in old}
    return dataclasses.replace(scene, things=renamed, exhaustive=frozenset())


def caption_questions(scene: Scene, captions: Iterable[str]) -> Iterator[Question]:
    """From "A man riding a horse": what he is doing, who is riding, and what he is riding."""
    things = nameable(scene)
    for caption in captions:
        match = _ACTION.fullmatch(" ".join(caption.lower().split()).rstrip(". "))
        if match is None or match["who"] not in things or len(match["rest"].split()) > 8:
            continue
        who, verb, rest = match.group("who", "verb", "rest")
        explanation = ground(f"the {who} is {verb} {rest}", things)
        if verb not in NOT_ACTIONS:
            yield Question(scene, "caption", f"What is the {who} doing?", verb, explanation)
        yield Question(scene, "caption", f"Who is {verb} {rest}?", who, explanation)
        for noun in things:
            if found := re.match(rf"((?:\w+ )??)(?:an?|the|his|her) (?:\w+ )?{re.escape(noun)}{_NOUN_END}", rest):
                text = f"What is the {who} {verb} {found[1]}".strip() + "?"
                yield Question(scene, "caption", text, noun, explanation)
