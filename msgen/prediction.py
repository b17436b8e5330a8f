"""Answering a stream of records."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from .data.records import Record
from .pipeline import ExplainedVQAPipeline

RESULT_FIELDS = ("answer", "explanation", "score", "regions", "error")


def predict(vqa: ExplainedVQAPipeline, records: Iterable[Record], batch_size: int, **options: Any) -> Iterator[Record]:
    """Yield each record with the model's result in place of its references, or with `error` if its row failed."""
    for batch in map(list, itertools.batched(records, batch_size, strict=False)):
        for record, result in zip(batch, _answer(vqa, batch, options), strict=True):
            yield {**{name: value for name, value in record.items() if name not in RESULT_FIELDS}, **result}


def _answer(vqa: ExplainedVQAPipeline, batch: list[Record], options: dict[str, Any]) -> list[Record]:
    try:
        return vqa(batch, batch_size=len(batch), **options)
    except (OSError, ValueError) as error:
        if len(batch) == 1:
            return [{"error": str(error)}]
        return [result for record in batch for result in _answer(vqa, [record], options)]
