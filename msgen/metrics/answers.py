"""Answer accuracy: exact match, and VQA v2's soft accuracy."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

VQA_ANSWERS = 10
MAX_CLASSES = 20

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = "zero one two three four five six seven eight nine ten"
# Those that VQA's scorer also accepts with an apostrophe missing. "It's" and "she'd" are not among them.
_CONTRACTED = (
    "ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd "
    "he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've "
    "needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd "
    "somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd something'd've "
    "something'll that's there'd there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't "
    "we'd've we've weren't what'll what're what's what've when's where'd where's where've who'd who'd've who'll who's "
    "who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll "
    "you're you've"
)
_SPELLINGS = {
    **{"none": "0", "a": "", "an": "", "the": ""},
    **{word: str(number) for number, word in enumerate(_NUMBERS.split())},
    **{word[: m.start()] + word[m.end() :]: word for word in _CONTRACTED.split() for m in re.finditer("'", word)},
}


def is_correct(answer: str, references: Iterable[str]) -> bool:
    """Exact match with any reference, ignoring letter case, spacing and a final full stop."""
    return normalise(answer) in map(normalise, references)


def answer_score(answer: str, references: Sequence[str]) -> float:
    """Ten references are people's votes, as in VQA v2. Any other number are alternatives."""
    return soft_accuracy(answer, references) if len(references) == VQA_ANSWERS else is_correct(answer, references)


def soft_accuracy(answer: str, votes: Sequence[str]) -> float:
    """Each voter is left out in turn, and three of the others make a full score."""
    texts = [text.replace("\n", " ").replace("\t", " ").strip() for text in (answer, *votes)]
    if len(set(texts[1:])) > 1:  # the official scorer normalises nothing when all agree
        texts = list(map(_vqa_form, texts))
    hits, total = texts.count(texts[0]) - 1, len(votes)
    return (hits * min(1, (hits - 1) / 3) + (total - hits) * min(1, hits / 3)) / total


def per_answer(answers: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Any]:
    """For a small set of answers: each one's precision and recall, and the score of always giving the commonest."""
    wanted = [normalise(texts[0]) for texts in references]
    support = Counter(wanted)
    if not 0 < len(support) <= MAX_CLASSES:
        return {}
    # An accepted alternative counts as the first reference.
    given = [w if is_correct(a, r) else normalise(a) for a, r, w in zip(answers, references, wanted, strict=True)]
    said, hits = Counter(given), Counter(g for g, w in zip(given, wanted, strict=True) if g == w)
    majority = support.most_common(1)[0][0]
    return {
        "answers": {
            answer: {
                "precision": 100 * hits[answer] / said[answer] if said[answer] else None,
                "recall": 100 * hits[answer] / count,
                "count": count,
            }
            for answer, count in support.most_common()
        },
        "majority": {
            "answer": majority,
            "accuracy": 100 * sum(answer_score(majority, texts) for texts in references) / len(references),
        },
    }


def normalise(answer: str) -> str:
    return " ".join(answer.casefold().split()).removesuffix(".")


@functools.lru_cache(100_000)
def _vqa_form(text: str) -> str:
    has_thousands = re.search(r"\d,\d", text) is not None
    marks = {ord(m): "" if has_thousands or f"{m} " in text or f" {m}" in text else " " for m in _PUNCTUATION}
    words = re.sub(r"\.(?!\d)", "", text.translate(marks), count=32).lower().split()
    return " ".join(filter(None, (_SPELLINGS.get(word, word) for word in words)))
