"""Answering one batch: write the outputs, then read scores, traces and audits off them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from processing_msgen import MSGeNProcessor, Region, clip_box, find_regions, format_notation, parse_notation
from processing_msgen.template_msgen import Output

from ..calibration import Calibration
from ..running import Reader
from .audit import audit
from .closed import write_closed
from .evidence import answer_evidence, box_evidence
from .questions import Question, Result, pose, weigh_directly, write
from .watching import Stream, trace


@dataclasses.dataclass
class Wishes:
    """What the caller wants beside the answers. The pipeline's `__call__` describes each."""

    audit: bool = False
    trace: bool = False
    evidence: bool = False
    min_score: float | None = None
    stream: Stream | None = None


def answer(
    read: Reader,
    processor: MSGeNProcessor,
    questions: Sequence[Question],
    calibration: Calibration,
    wishes: Wishes,
    options: dict[str, Any],
) -> list[list[Result]]:
    """Each question's results, of which there are `num_return_sequences`."""
    template, count, is_closed = processor.template, len(questions), questions[0].candidates is not None
    _check(read, questions, calibration, wishes, options)
    if is_closed:
        questions, targets, choices = zip(*write_closed(read, template, questions, options), strict=True)
        prompts = pose(read, template, questions)
    else:
        prompts = pose(read, template, questions)
        streaming = {} if wishes.stream is None else {"streamer": wishes.stream.streamer(template, questions)}
        targets = tuple(write(prompts, template, [q.start(template) for q in questions], **options, **streaming))
    each = len(targets) // count
    questions = [question for question in questions for _ in range(each)]

    # Teacher forcing gives probabilities that the search has not reshaped.
    outputs = [template.decode_target(t, q.photo.size) for t, q in zip(targets, questions, strict=True)]
    forced = prompts.force(targets)
    sequences = [[template.frame.decoder_start, *target] for target in targets]
    results = processor.post_process_explanations(sequences, [q.photo.size for q in questions], forced.logits)
    wanted = [
        row
        for row, q in enumerate(questions)
        if _kind(q) == "explained" and (wishes.evidence or calibration.has("explained"))
    ]
    direct = {}
    if wanted and read.model.config.knows_direct_task:
        scores = weigh_directly(
            read, template, [questions[row] for row in wanted], [outputs[row].answer for row in wanted]
        )
        direct = dict(zip(wanted, scores, strict=True))

    for row, (question, target, output, result) in enumerate(zip(questions, targets, outputs, results, strict=True)):
        logits = forced.logits[row]
        _score(processor, question, target, output, logits, direct.get(row), result, calibration, wishes.evidence)
        if wishes.trace:
            result["trace"] = trace(template, forced, row, target, output)
        if wishes.audit:
            result["audit"] = audit(read, template, question, result)
        if is_closed:
            result["candidates"] = choices[row].probabilities
            result["answer"], result["score"] = next(iter(result["candidates"].items()))
        if wishes.min_score is not None and result["score"] < wishes.min_score:
            result["answer"], result["withheld"] = None, result["answer"]
    return [results[start : start + each] for start in range(0, len(results), each)]


def _check(
    read: Reader, questions: Sequence[Question], calibration: Calibration, wishes: Wishes, options: dict[str, Any]
) -> None:
    if questions[0].candidates is not None:
        several = options.get("num_return_sequences") or read.model.generation_config.num_return_sequences or 1
        if several > 1 or wishes.stream is not None:
            raise ValueError(
                "candidates give one result, which is settled last; leave stream and num_return_sequences out"
            )
    if wishes.min_score is None:
        return
    if not 0 <= wishes.min_score <= 1:
        raise ValueError(f"min_score must be between 0 and 1, not {wishes.min_score}")
    kinds = {_kind(question) for question in questions}
    if None in kinds:
        raise ValueError("min_score needs fitted scores, and none is fitted for captions, phrases, candidates or edits")
    if not all(map(calibration.has, kinds)):
        raise ValueError("min_score needs scores fitted to these weights and this sampling; see `msgen calibrate`")


def _kind(question: Question) -> str | None:
    """Which fit knows such answers."""
    if question.task != "answer" or question.explanation is not None or question.candidates is not None:
        return None
    return "direct" if question.is_direct else "explained"


def _score(
    processor: MSGeNProcessor,
    question: Question,
    target: list[int],
    output: Output,
    logits: torch.Tensor,
    direct: float | None,
    result: Result,
    calibration: Calibration,
    shows_evidence: bool,
) -> None:
    """Put fitted scores in place of the model's own probabilities, where there are any."""
    given = find_regions(question.explanation or "")
    parts = [(result, _kind(question), answer_evidence(processor, target, output, logits, direct))]
    for index, (region, position) in enumerate(zip(result["regions"], output.box_positions, strict=True)):
        parts.append((region, None if index < len(given) else "box", box_evidence(processor, target, position, logits)))
    for part, kind, evidence in parts:
        score = calibration.score(kind, evidence)
        part |= {"calibrated": False} if score is None else {"score": score, "calibrated": True}
        if shows_evidence:
            part["evidence"] = evidence
    if given:  # the caller's boxes come back as they were, not rounded to bins
        for region, (_, box) in zip(result["regions"], given, strict=False):
            region["box"] = [int(value) if value % 1 == 0 else value for value in clip_box(box, question.photo.size)]
        boxes = (region["box"] for region in result["regions"])
        pieces = parse_notation(result["explanation"])
        result["explanation"] = format_notation(
            p if isinstance(p, str) else Region(p.label, next(boxes)) for p in pieces
        )
