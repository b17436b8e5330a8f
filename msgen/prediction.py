"""Answering many records, into a file that a stopped run goes on with."""

import functools
import hashlib
import itertools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from .building import lasting_name
from .checkpoints import DEFAULT, fingerprint
from .data.records import Record, record_encoder
from .pipeline import ExplainedVQAPipeline

RESULT_FIELDS = ("answer", "explanation", "score", "calibrated", "regions", "withheld", "audit", "trace", "error")


def predict(vqa: ExplainedVQAPipeline, records: Iterable[Record], batch_size: int, **options: Any) -> Iterator[Record]:
    """Yield each record with the model's result in place of its references, or with `error` if its row failed."""
    for batch in map(list, itertools.batched(records, batch_size, strict=False)):
        for record, result in zip(batch, _answer(vqa, batch, options), strict=True):
            yield {**{name: value for name, value in record.items() if name not in RESULT_FIELDS}, **result}


def predict_all(
    vqa: ExplainedVQAPipeline,
    records: Sequence[Record],
    batch_size: int,
    output: Path | None,
    settings: dict[str, Any],
    **options: Any,
) -> list[Record]:
    """The predictions in the records' order, though they are made a photo at a time.

    Each is added to `output` as it comes, and the file is put in order at the end. If it is there already, from the
    same records and `settings`, only rows that are missing, failed or older than their photo are answered.
    """
    done: dict[int, Record] = {}

    def answer_the_rest() -> Iterator[Record]:
        order = [index for index in photo_order(records) if index not in done]
        rows = predict(vqa, (records[index] for index in order), batch_size, **options)
        progress = tqdm(rows, total=len(records), initial=len(done), unit="question", disable=None)
        for row, index in zip(progress, order, strict=True):
            done[index] = row
            yield row

    if output is None:
        list(answer_the_rest())
        return [done[index] for index in range(len(records))]
    output.parent.mkdir(parents=True, exist_ok=True)
    encode = record_encoder(output.parent)
    try:
        with FileLock(output.with_name(f"{output.name}.lock"), timeout=0):
            _claim(output, {**settings, "records": _digest(map(encode, records))})
            done |= _finished_rows(output, records)
            _replace(output, map(encode, done.values()))
            settings_file(output).touch()  # no row is now older than its photo
            if done:
                print(f"{len(done)} of {len(records)} rows are kept from an earlier run", file=sys.stderr)
            with output.open("ab", buffering=0) as file:
                file.writelines(map(encode, answer_the_rest()))
            _replace(output, (encode(done[index]) for index in range(len(records))))
    except Timeout:
        raise FileExistsError(f"another run is writing {output}") from None
    return [done[index] for index in range(len(records))]


def photo_order(records: Sequence[Record]) -> list[int]:
    """The records' indices, with those on one photo side by side, so that they share its encoding."""
    groups = defaultdict(list)
    for index, record in enumerate(records):
        groups[photo_key(record["image"])].append(index)
    return list(itertools.chain.from_iterable(groups.values()))


def photo_key(image: Any) -> Any:
    return image if isinstance(image, str | bytes | Path) else id(image)


def describe_run(vqa: ExplainedVQAPipeline, name: str, options: dict[str, Any], seed: int | None) -> dict[str, Any]:
    """What predictions depend on besides their questions."""
    model: Any = vqa.model
    defaults = {"do_sample": False, "num_beams": 1, "direct": False, **model.generation_config.to_diff_dict()}
    decoding = {key: value for key, value in defaults.items() if not key.endswith(("_id", "_version", "_config"))}
    return {
        "checkpoint": name if name == DEFAULT else lasting_name(name),
        "weights": fingerprint(model.state_dict()),
        "config": _digest([model.config.to_json_string().encode()]),
        "precision": str(model.dtype).removeprefix("torch."),
        "optimize": vqa.runner.optimize,
        "calibration": _digest([json.dumps(fits).encode()])
        if (fits := vqa.calibration.for_model(model).fits)
        else None,
        "device": str(vqa.device),
        "decoding": {**decoding, **options, "seed": seed},
        "versions": {package: metadata.version(package) for package in ("msgen-vqa", "torch", "transformers")},
    }


def settings_file(predictions: Path) -> Path:
    return predictions.with_name(f"{predictions.name}.settings.json")


def _answer(vqa: ExplainedVQAPipeline, batch: list[Record], options: dict[str, Any]) -> list[Record]:
    """A failing batch is halved until its bad rows stand alone."""
    try:
        return vqa(batch, batch_size=len(batch), **options)
    except (OSError, ValueError) as error:
        if len(batch) == 1:
            return [{"error": str(error)}]
    return [*_answer(vqa, batch[: len(batch) // 2], options), *_answer(vqa, batch[len(batch) // 2 :], options)]


def _claim(output: Path, settings: dict[str, Any]) -> None:
    file, advice = settings_file(output), "remove it or choose another --output"
    if not output.exists():
        _replace(file, [json.dumps(settings, indent=2).encode()])
    elif not file.exists():
        raise FileExistsError(f"{output} already exists; {advice}")
    else:
        begun, now = json.loads(file.read_bytes()), json.loads(json.dumps(settings))
        if other := [name for name in now if begun.get(name) != now[name]]:
            raise FileExistsError(f"{output} already exists, from a run with other {', '.join(other)}; {advice}")


def _finished_rows(output: Path, records: Sequence[Record]) -> dict[int, Record]:
    folder, begun = output.parent.resolve(), settings_file(output).stat().st_mtime_ns

    def key(row: Record) -> str:
        return json.dumps([row["id"], row["question"], os.path.normpath(folder / row["image"])], default=str)

    @functools.cache
    def is_newer(photo: str) -> bool:
        return os.path.exists(photo) and os.stat(photo).st_ctime_ns > begun

    waiting, found = defaultdict(list), {}
    for index, record in reversed(list(enumerate(records))):
        waiting[key(record)].append(index)
    *lines, _torn = output.read_bytes().split(b"\n") if output.exists() else [b""]
    for number, line in enumerate(lines, 1):
        try:
            index = waiting[key(row := json.loads(line))].pop()
        except (ValueError, LookupError, TypeError) as error:
            raise FileExistsError(f"{output}, line {number}, is not from this run; choose another --output") from error
        if not row.get("error") and not is_newer(records[index]["image"]):
            found[index] = row | {"image": records[index]["image"]}
    return found


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    """A kill leaves the old file or the new one."""
    with (unfinished := path.with_name(f"{path.name}.unfinished")).open("wb") as file:
        file.writelines(lines)
    unfinished.replace(path)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
