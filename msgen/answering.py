"""Answering one batch of questions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from processing_msgen import MSGeNProcessor

from .photos import Photo
from .running import Reader

type Result = dict[str, Any]


@dataclass
class Question:
    photo: Photo
    text: str
    is_direct: bool


def answer(
    read: Reader, processor: MSGeNProcessor, questions: Sequence[Question], options: dict[str, Any]
) -> list[list[Result]]:
    """Each question's results, of which there are `num_return_sequences`."""
    template = processor.template
    ids = [template.encode_prompt(q.text, q.photo.size, q.is_direct) for q in questions]
    prompts = read([q.photo for q in questions], ids)
    sequences = prompts.generate(**options)
    # A pass over the finished output gives probabilities that the search has not reshaped.
    targets = [
        row[1 : row.index(template.eos_id, 1) + 1 if template.eos_id in row[1:] else None] for row in sequences.tolist()
    ]
    logits = prompts.force(targets).logits
    results = processor.post_process_explanations(sequences, [q.photo.size for q in questions], logits)
    each = len(results) // len(questions)
    return [results[start : start + each] for start in range(0, len(results), each)]
