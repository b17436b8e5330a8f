"""What the subcommands do. `msgen_cli` parses their flags."""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from tqdm.auto import tqdm

from processing_msgen import load_photo

from .data.prepare import Split, prepare_annotations, prepare_shapes
from .data.records import Record, read_records, write_records
from .drawing import draw
from .evaluation import check_ids, format_scores, in_order_of, read_predictions, submission
from .metrics import Placeholders, score_predictions
from .metrics.concepts import read_concepts
from .metrics.scoring import GROUP_FIELDS, JAVA_SCORES
from .pipeline import ExplainedVQAPipeline, load
from .prediction import describe_run, predict, settings_file

GENERATION_FLAGS = ("num_beams", "top_p", "max_new_tokens")
OPTIMIZE: dict[str, Any] = {"all": True, "lossless": "lossless", "none": False}


def run(args: argparse.Namespace) -> int:
    """Run `args.command` and return its exit status."""
    commands = {
        "ask": _ask,
        "predict": _predict,
        "evaluate": _evaluate,
        "submission": _submission,
        "prepare": _prepare,
        "train": _train,
    }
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
    optimize = OPTIMIZE[args.optimize or ("lossless" if args.command == "evaluate" else "all")]
    vqa = load(args.model, device=args.device, base=args.base, optimize=optimize)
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
    result = vqa(image=photo, question=args.question, task=args.task, **options)
    if args.json:
        print(json.dumps(result))
    else:
        print("Answer:", _printable(result["answer"]))
        if result["explanation"] is not None:
            print("Because", _printable(result["explanation"]))
    if args.draw is not None:
        args.draw.parent.mkdir(parents=True, exist_ok=True)
        draw(photo, result, args.question or "").save(args.draw)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _refuse_existing(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"{path} already exists; remove it or choose another --output")


def _predictions(args: argparse.Namespace, records: list[Record]) -> tuple[list[Record], dict[str, Any]]:
    """The model's predictions and its settings. Both are also written, as they come, if there is an `--output`."""
    if args.output is not None:
        _refuse_existing(args.output)
    vqa, options = _load(args)
    vqa(Image.new("RGB", (1, 1)), "?", **options)  # options that no row can meet fail here, not once in each row
    settings = describe_run(vqa, args.model, options, args.seed)
    rows = predict(vqa, records, args.batch_size, **options)
    kept, written = itertools.tee(tqdm(rows, total=len(records), unit="question", disable=None))
    if args.output is not None:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        settings_file(args.output).write_text(json.dumps(settings, indent=2))
        write_records(args.output, written)
    return list(kept), settings


def _report_failures(predictions: list[Record]) -> int:
    if failed := [row for row in predictions if row.get("error")]:
        first = f"record {failed[0]['id']}: {failed[0]['error']}"
        print(f"msgen: {len(failed)} of {len(predictions)} rows failed, the first being {first}", file=sys.stderr)
    return int(bool(failed))


def _predict(args: argparse.Namespace) -> int:
    records = list(read_records(args.questions))  # every row is checked before the long part starts
    return _report_failures(_predictions(args, records)[0])


def _evaluate(args: argparse.Namespace) -> int:
    records = [record for path in args.references for record in read_records(path, require_answer=True)]
    check_ids(records)
    concepts = args.concepts and read_concepts(args.concepts)
    if unknown := [field for field in args.by if not any(field in record for record in records)]:
        raise ValueError(f"no reference has the field {', '.join(unknown)}")
    settings: dict[str, Any] | None
    if args.predictions is None:
        predictions, settings = _predictions(args, records)
    elif args.output is not None:
        raise ValueError("--output keeps a --model's predictions; to keep the scores, redirect them")
    else:
        predictions = in_order_of(records, list(read_predictions(args.predictions)))
        file = settings_file(args.predictions)
        settings = json.loads(file.read_bytes()) if file.exists() else None
    rule = Placeholders(args.min_iou, args.placeholder, args.keep_labels)
    by = list(dict.fromkeys([*GROUP_FIELDS, *args.by]))
    scores = score_predictions(predictions, records, rule, concepts, by, () if args.no_java else JAVA_SCORES)
    scores |= {"failed": sum(bool(row.get("error")) for row in predictions), "settings": settings}
    print(json.dumps(scores, indent=2) if args.json else "\n".join(map(_printable, format_scores(scores))))
    return _report_failures(predictions)


def _submission(args: argparse.Namespace) -> None:
    _refuse_existing(args.output)
    predictions = in_order_of(list(read_records(args.questions)), list(read_predictions(args.predictions)))
    text = submission(predictions, args.server)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(text)


def _prepare(args: argparse.Namespace) -> None:
    from .data.published import Source, detect_format, prepare_published  # this waits for datasets

    split, paths = Split(args.validation, args.test, args.validation_ids, args.test_ids), args.annotations
    if args.shapes is not None:
        counts = prepare_shapes(args.shapes, args.output, split, args.seed)
    elif len(paths) > 1 or detect_format(paths[0]) is not None:
        source = Source(paths, args.images, args.questions, args.scene_graphs, args.boxes, args.config, args.unbalanced)
        counts = prepare_published(source, args.output, split, args.split, not args.without_photos)
    elif args.split or args.without_photos:
        raise ValueError("--split and --without_photos are not for box annotations")
    else:
        counts = prepare_annotations(
            paths[0], args.output, split, args.images, args.seed, args.min_area, not args.partial_labels
        )
    for name, count in counts.items():
        print(f"{name}: {count}")


def _train(args: argparse.Namespace) -> None:
    from .training import main  # only training waits for datasets and Trainer

    main(args.flags)
