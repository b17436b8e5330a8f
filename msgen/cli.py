"""What the subcommands do. `msgen_cli` parses their flags."""

import argparse
import json
import sys
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from tqdm.auto import tqdm

from processing_msgen import load_photo

from .data.prepare import Split, prepare_annotations, prepare_shapes
from .data.records import read_records, write_records
from .drawing import draw
from .pipeline import ExplainedVQAPipeline, load
from .prediction import predict

GENERATION_FLAGS = ("num_beams", "top_p", "max_new_tokens")


def run(args: argparse.Namespace) -> int:
    """Run `args.command` and return its exit status."""
    commands = {"ask": _ask, "predict": _predict, "prepare": _prepare, "train": _train}
    try:
        return commands[args.command](args) or 0
    except (OSError, ValueError, FloatingPointError, StrictDataclassError) as error:
        print(f"msgen: error: {error}", file=sys.stderr)
        return 1


def _load(args: argparse.Namespace) -> tuple[ExplainedVQAPipeline, dict[str, Any]]:
    """The pipeline, and the options of its calls."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use --device {args.device}: {error}") from error
    vqa = load(args.model, device=args.device, base=args.base)
    if args.seed is not None:
        transformers.set_seed(args.seed)
    options = {name: getattr(args, name) for name in GENERATION_FLAGS if getattr(args, name) is not None}
    if args.top_p is not None:
        options["do_sample"] = True
    return vqa, {**options, "direct": args.direct}


def _ask(args: argparse.Namespace) -> None:
    photo = load_photo(args.photo)
    if args.draw is not None and args.draw.exists() and args.draw.samefile(args.photo):
        raise ValueError(f"--draw would overwrite the photo {args.photo}")
    vqa, options = _load(args)
    result = vqa(image=photo, question=args.question, **options)
    if args.json:
        print(json.dumps(result))
    else:
        print("Answer:", _printable(result["answer"]))
        if result["explanation"] is not None:
            print("Because", _printable(result["explanation"]))
    if args.draw is not None:
        args.draw.parent.mkdir(parents=True, exist_ok=True)
        draw(photo, result, args.question).save(args.draw)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _predict(args: argparse.Namespace) -> int:
    if args.output.exists():
        raise FileExistsError(f"{args.output} already exists; remove it or choose another --output")
    records = list(read_records(args.questions))  # every row is checked before the long part starts
    vqa, options = _load(args)
    vqa(Image.new("RGB", (1, 1)), "?", **options)  # options that no row can meet fail here, not once in each row
    failed = []

    def note_failure(record: dict[str, Any]) -> dict[str, Any]:
        if "error" in record:
            failed.append(f"record {record['id']}: {record['error']}")
        return record

    predictions = predict(vqa, records, args.batch_size, **options)
    write_records(args.output, map(note_failure, tqdm(predictions, total=len(records), unit="question", disable=None)))
    if failed:
        print(f"msgen: {len(failed)} of {len(records)} rows failed, the first being {failed[0]}", file=sys.stderr)
    return int(bool(failed))


def _prepare(args: argparse.Namespace) -> None:
    split = Split(args.validation, args.test, args.validation_ids, args.test_ids)
    if args.shapes is not None:
        counts = prepare_shapes(args.shapes, args.output, split, args.seed)
    else:
        counts = prepare_annotations(
            args.annotations, args.output, split, args.images, args.seed, args.min_area, not args.partial_labels
        )
    for name, count in counts.items():
        print(f"{name}: {count}")


def _train(args: argparse.Namespace) -> None:
    from .training import main  # only training waits for datasets and Trainer

    main(args.flags)
