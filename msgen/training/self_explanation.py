"""Explanations for records that have only an answer, from the model that is about to be tuned on them.

Alone, such records train the direct task: the explained answer would not learn from them, and explaining would fade.
"""

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset, concatenate_datasets
from tqdm.auto import tqdm

from modeling_msgen.generation_msgen import DEFAULT_MAX_LENGTH
from processing_msgen import Piece, Region, format_notation, parse_notation

from ..metrics import is_correct
from ..tasks import CAPTION
from .batching import MSGeNCollator
from .data import photo_source

BATCH_SIZE, DRAWS = 24, 4
LONGEST = DEFAULT_MAX_LENGTH - 16  # a longer output was closed by the limit, and not by the model


def unexplained_rows(records: Dataset, limit: int, seed: int) -> list[int]:
    """At most `limit` of them, with those on one photo together."""
    batches = records.select_columns(["question", "explanation"]).iter(10_000)
    pairs = (pair for batch in batches for pair in zip(batch["question"], batch["explanation"], strict=True))
    rows = torch.tensor([not texts and question != CAPTION for question, texts in pairs]).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:limit]].sort().values
    first: dict[int, int] = {}
    return sorted(rows.tolist(), key=lambda row: first.setdefault(hash(photo_source(records[row]["image"])), row))


def explain_rows(model: Any, collator: MSGeNCollator, records: Dataset, rows: list[int]) -> dict[int, str]:
    """The model's explanation of each row where it agrees with the answer or can be made to."""
    found: dict[int, str] = {}
    state = PartialState()
    with state.split_between_processes(rows) as own:
        for options in ({"do_sample": False}, {"do_sample": True, "num_return_sequences": DRAWS}):
            left, size = [row for row in own if row not in found], BATCH_SIZE // options.get("num_return_sequences", 1)
            for start in tqdm(range(0, len(left), size), desc="Explaining the answers", disable=None):
                batch = left[start : start + size]
                texts = _explain(model, collator, [records[row] for row in batch], options)
                found |= {row: text for row, text in zip(batch, texts, strict=True) if text is not None}
    return dict(sorted(gather_object(list(found.items()))))


def add_explained(records: Dataset, source: Dataset, explanations: Mapping[int, str]) -> Dataset:
    """`records`, followed by those rows of `source` with their explanations."""
    if not explanations:
        return records
    texts = list(explanations.values())
    copies = source.select(list(explanations))
    copies = copies.map(lambda _, index: {"explanation": [texts[index]]}, with_indices=True, features=source.features)
    return concatenate_datasets([records, copies])


def correct(explanation: str, given: str, wanted: str) -> str | None:
    """From "the [cup](...) is red" with the answer "red", the same for "blue". Yes and no need another sentence."""
    word = re.compile(rf"(?<![\w-]){re.escape(given)}(?![\w-])", re.IGNORECASE)
    pieces = parse_notation(explanation)
    texts = [piece if isinstance(piece, str) else piece.label for piece in pieces]
    is_verdict = is_correct(given, ["yes", "no"]) or is_correct(wanted, ["yes", "no"])
    if is_verdict or sum(len(word.findall(text)) for text in texts) != 1:
        return None
    changed: list[Piece] = []
    for piece, text in zip(pieces, texts, strict=True):
        text = word.sub(lambda _: wanted.strip(), text)
        changed.append(text if isinstance(piece, str) else Region(text, piece.box))
    return format_notation(changed)


def _explain(model: Any, collator: MSGeNCollator, records: Sequence[Any], options: dict[str, Any]) -> list[str | None]:
    processor, sizes = collator.processor, collator.sizes(records)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the length limit ended")
        ids = model.generate(
            **collator.prompts(records).to(model.device), num_beams=1, max_length=DEFAULT_MAX_LENGTH, **options
        )
    lengths = (ids != model.config.pad_token_id).sum(1).tolist()
    outputs = zip(processor.post_process_explanations(ids, sizes), lengths, strict=True)
    chosen = []
    for record, size in zip(records, sizes, strict=True):
        draws = [draw for draw, length in itertools.islice(outputs, len(ids) // len(records)) if length <= LONGEST]
        # With the answer that is trained: another of VQA's ten may be its opposite.
        agreeing = [draw["explanation"] for draw in draws if is_correct(draw["answer"], record["answer"][:1])]
        corrected = [correct(draw["explanation"], draw["answer"], record["answer"][0]) for draw in draws]
        fitting = (text for text in agreeing + corrected if text and _is_encodable(processor, record, text, size))
        chosen.append(next(fitting, None))
    return chosen


def _is_encodable(processor: Any, record: Any, explanation: str, size: Any) -> bool:
    try:
        return len(processor.template.encode_target(record["answer"][0], explanation, size)) <= DEFAULT_MAX_LENGTH
    except ValueError:
        return False
