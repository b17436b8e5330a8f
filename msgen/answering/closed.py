"""Closed answers: the caller's candidates, each with a probability."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from processing_msgen.template_msgen import Template

from ..metrics.answers import is_correct, normalise
from ..running import Reader
from .questions import Question, pose, require_direct_task, weigh, write

MAX_CANDIDATES = 5000
TOKENS_AT_ONCE = 1024  # each has logits over the whole vocabulary
SECOND_TRY = {"num_beams": 4, "num_return_sequences": 4, "do_sample": False}


class Choice(NamedTuple):
    probabilities: dict[str, float]  # the likeliest first
    ids: list[int]  # of the likeliest


def checked_candidates(candidates: Any) -> list[str]:
    if not isinstance(candidates, list | tuple) or not 0 < len(candidates) <= MAX_CANDIDATES:
        raise ValueError(f"candidates must be a list of 1 to {MAX_CANDIDATES} answers")
    if wrong := [text for text in candidates if not isinstance(text, str) or not text.strip()]:
        raise ValueError(f"a candidate must be text that is not empty, not {wrong[0]!r}")
    seen: dict[str, str] = {}
    for text in candidates:
        if seen.setdefault(normalise(text), text) != text:
            raise ValueError(f"the candidates {seen[normalise(text)]!r} and {text!r} are the same answer")
    return list(seen.values())


def write_closed(
    read: Reader, template: Template, questions: Sequence[Question], options: dict[str, Any]
) -> list[tuple[Question, list[int], Choice]]:
    """For each question: the one that was answered in the end, its output, and the candidates' probabilities."""
    opening, choices, starts = template.phrases["answer_opening"], {}, []
    for index, question in enumerate(questions):
        start = question.start(template)
        if question.explanation is None:
            require_direct_task(read, "candidates are weighed under")
            choices[index] = choice = _choose(read, template, question.directly(), opening)
            if question.is_direct:
                start = [*opening, *choice.ids, template.eos_id]
            elif template.order == "alpha":
                start = [*opening, *choice.ids, *template.phrases["explanation_separator"]]
        starts.append(start)
    targets = write(pose(read, template, questions), template, starts, **options)

    outputs = []
    for index, (question, target) in enumerate(zip(questions, targets, strict=True)):
        if question.explanation is not None:
            start = target[: template.decode_target(target, question.photo.size).answer_positions.start]
            choices[index] = choice = _choose(read, template, question, start)
            target = [*start, *choice.ids, template.eos_id]
        elif not _agrees(template, question, target, choice := choices[index]):
            # An explanation that argues for another answer must not stand beside this one.
            others = write(pose(read, template, [question]), template, [[]], **options | SECOND_TRY)
            if agreeing := [other for other in others if _agrees(template, question, other, choice)]:
                target = agreeing[0]
            else:
                question, target = question.directly(), [*opening, *choice.ids, template.eos_id]
        outputs.append((question, target, choice))
    return outputs


def _agrees(template: Template, question: Question, target: list[int], choice: Choice) -> bool:
    return is_correct(template.decode_target(target, question.photo.size).answer, list(choice.probabilities)[:1])


def _choose(read: Reader, template: Template, question: Question, start: list[int]) -> Choice:
    """A candidate also counts in lower case, as most training answers are written."""
    forms = [(text, form) for text in question.candidates or () for form in dict.fromkeys([text, text.lower()])]
    answers = [template.encode_answer(form) for _, form in forms]
    size = max(1, TOKENS_AT_ONCE // (len(start) + max(map(len, answers))))
    scores = []
    for part in itertools.batched(answers, size, strict=False):
        prompts = pose(read if len(answers) <= 16 else read.apart(), template, [question])
        scores += weigh(prompts, template, start, part)
    shares, totals = torch.tensor(scores).double().softmax(0).tolist(), dict[str, float]()
    for (text, _), share in zip(forms, shares, strict=True):
        totals[text] = totals.get(text, 0) + share
    ranked = dict(sorted(totals.items(), key=lambda item: -item[1]))
    best = max((index for index, (text, _) in enumerate(forms) if text == next(iter(ranked))), key=shares.__getitem__)
    return Choice(ranked, answers[best])
