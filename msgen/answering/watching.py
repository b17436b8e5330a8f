"""Watching an answer being written: as a stream of words and whole boxes, or afterwards as a trace."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.generation import BaseStreamer

from modeling_msgen import MSGeNOutput
from processing_msgen.template_msgen import Output, Template

from .questions import Question, Result


class Stream:
    """Numbers the questions of one call, across its batches."""

    def __init__(self, callback: Callable[[int, Result], Any]) -> None:
        if not callable(callback):
            raise TypeError("stream must be a function of a question's number and its result so far")
        self.callback, self.count = callback, 0

    def streamer(self, template: Template, questions: Sequence[Question]) -> BaseStreamer:
        first, self.count = self.count, self.count + len(questions)
        return _Streamer(lambda index, result: self.callback(first + index, result), template, questions)


class _Streamer(BaseStreamer):
    def __init__(self, callback: Callable[[int, Result], Any], template: Template, questions: Sequence[Question]):
        self.callback, self.template, self.questions = callback, template, questions
        self.rows: list[list[int]] = [[] for _ in questions]
        self.shown: list[Output | None] = [None] * len(questions)

    def put(self, value: torch.Tensor) -> None:
        if len(value) != len(self.rows):
            raise ValueError("a stream shows one result for each question; leave num_return_sequences out")
        for index, (question, row) in enumerate(zip(self.questions, self.rows, strict=True)):
            row += value[index].flatten().tolist()
            output, last = (
                self.template.decode_start(row[1:], question.photo.size, question.is_direct),
                self.shown[index],
            )
            if output is not None and (last is None or output.as_result() != last.as_result()):
                self.shown[index] = output
                self.callback(index, output.as_result())

    def end(self) -> None:
        """The end token has already shown the last word."""


def trace(template: Template, forced: MSGeNOutput, row: int, target: list[int], output: Output) -> dict[str, Any]:
    """The Selector's probability of the Speaker at each token, and the Pointer's attention over each box's steps."""
    if forced.selector_logits is None or forced.pointer_scores is None:
        raise ValueError("a model with use_pointer=False has no Selector or Pointer to trace")
    speaker = forced.selector_logits[row, : len(target)].float().sigmoid().tolist()
    tokens = [template.tokenizer.decode([token], clean_up_tokenization_spaces=False) for token in target]
    maps = (forced.pointer_scores[row, at : at + 4].float().softmax(-1).mean(0) for at in output.box_positions)
    return {
        "steps": [{"token": token, "speaker": share} for token, share in zip(tokens, speaker, strict=True)],
        "attention": [
            weights.cpu().double().round(decimals=6).view(math.isqrt(len(weights)), -1).tolist() for weights in maps
        ],
    }
