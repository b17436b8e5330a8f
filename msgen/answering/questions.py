"""A question as the pipeline holds it, and the model's two ways to meet it: writing, and weighing given answers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import torch

from processing_msgen.template_msgen import Template

from ..photos import Photo
from ..running import Prompts, Reader

type Result = dict[str, Any]


@dataclasses.dataclass
class Question:
    photo: Photo
    text: str
    is_direct: bool
    task: str = "answer"
    explanation: str | None = None  # for the model to continue
    candidates: Sequence[str] | None = None

    def directly(self) -> Self:
        return dataclasses.replace(self, is_direct=True, explanation=None)

    def start(self, template: Template) -> list[int]:
        return [] if self.explanation is None else template.encode_start(self.explanation, self.photo.size)


def pose(read: Reader, template: Template, questions: Sequence[Question]) -> Prompts:
    prompts = [template.encode_prompt(q.text, q.photo.size, q.is_direct) for q in questions]
    if (longest := max(map(len, prompts))) > (limit := read.model.config.max_prompt_length):
        raise ValueError(f"the question takes {longest} tokens, but the model reads at most {limit}")
    return read([q.photo for q in questions], prompts)


def write(prompts: Prompts, template: Template, starts: Sequence[list[int]], **options: Any) -> list[list[int]]:
    """Each output from its first token to its end token."""
    rows = prompts.generate(decoder_prefixes=starts, **options)[:, 1:].tolist()
    return [row[: row.index(template.eos_id) + 1] if template.eos_id in row else row for row in rows]


def log_probabilities(logits: torch.Tensor, target: list[int]) -> torch.Tensor:
    """Of each token of `target`, given the logits of its row from `Prompts.force`."""
    return logits[: len(target)].float().log_softmax(-1)[range(len(target)), target]


def weigh(prompts: Prompts, template: Template, start: list[int], answers: Sequence[list[int]]) -> list[float]:
    """The log-probability that each answer, and then the end, follows `start`."""
    targets = [[*start, *answer, template.eos_id] for answer in answers]
    rows = zip(prompts.force(targets).logits[:, len(start) :], targets, strict=True)
    return [log_probabilities(logits, target[len(start) :]).sum().item() for logits, target in rows]


def weigh_directly(
    read: Reader, template: Template, questions: Sequence[Question], answers: Sequence[str]
) -> list[float]:
    """Under the direct task, where no explanation has given the answer away."""
    prompts = pose(read, template, [question.directly() for question in questions])
    return weigh(prompts, template, template.phrases["answer_opening"], list(map(template.encode_answer, answers)))


def require_direct_task(read: Reader, purpose: str) -> None:
    if not read.model.config.knows_direct_task:
        raise ValueError(
            f"{purpose} the direct task, which this model was not trained on; train it with --direct_task_ratio 0.1"
        )
