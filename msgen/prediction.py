"""Answering a stream of records."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from .building import lasting_name
from .checkpoints import DEFAULT, fingerprint
from .data.records import Record
from .pipeline import ExplainedVQAPipeline

RESULT_FIELDS = ("answer", "explanation", "score", "calibrated", "regions", "withheld", "audit", "trace", "error")


def predict(vqa: ExplainedVQAPipeline, records: Iterable[Record], batch_size: int, **options: Any) -> Iterator[Record]:
    """Yield each record with the model's result in place of its references, or with `error` if its row failed."""
    for batch in map(list, itertools.batched(records, batch_size, strict=False)):
        for record, result in zip(batch, _answer(vqa, batch, options), strict=True):
            yield {**{name: value for name, value in record.items() if name not in RESULT_FIELDS}, **result}


def by_photo(records: Iterable[Record]) -> list[Record]:
    """Questions on one photo side by side, so that they share its encoding. Photos keep their order."""
    groups = defaultdict(list)
    for record in records:
        groups[record["image"]].append(record)
    return [record for group in groups.values() for record in group]


def describe_run(vqa: ExplainedVQAPipeline, name: str, options: dict[str, Any], seed: int | None) -> dict[str, Any]:
    """What predictions depend on besides their questions."""
    model: Any = vqa.model
    defaults = {"do_sample": False, "num_beams": 1, **model.generation_config.to_diff_dict()}
    decoding = {key: value for key, value in defaults.items() if not key.endswith(("_id", "_version", "_config"))}
    return {
        "checkpoint": name if name == DEFAULT else lasting_name(name),
        "weights": fingerprint(model.state_dict()),
        "precision": str(model.dtype).removeprefix("torch."),
        "optimize": vqa.runner.optimize,
        "device": str(vqa.device),
        "decoding": {**decoding, **options, "seed": seed},
        "versions": {package: metadata.version(package) for package in ("msgen-vqa", "torch", "transformers")},
    }


def settings_file(predictions: Path) -> Path:
    return predictions.with_name(f"{predictions.name}.settings.json")


def _answer(vqa: ExplainedVQAPipeline, batch: list[Record], options: dict[str, Any]) -> list[Record]:
    try:
        return vqa(batch, batch_size=len(batch), **options)
    except (OSError, ValueError) as error:
        if len(batch) == 1:
            return [{"error": str(error)}]
        return [result for record in batch for result in _answer(vqa, [record], options)]
