"""The `msgen` command. Each subcommand imports what it needs when it runs, so that help comes at once."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pipeline import ExplainedVQAPipeline

GENERATION_FLAGS = {
    "num_beams": (int, "search with this many beams"),
    "top_p": (float, "sample from the smallest set of tokens with this much probability"),
    "max_new_tokens": (int, "the length limit"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    # Training has a parser of its own.
    args = argparse.Namespace(run=_train, flags=argv[1:]) if argv[:1] == ["train"] else _parser().parse_args(argv)
    from huggingface_hub.errors import StrictDataclassError

    try:
        return args.run(args) or 0
    except (OSError, ValueError, FloatingPointError, StrictDataclassError) as error:
        print(f"msgen: error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="msgen", description="Answer questions about photos, with words and boxes.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    answering = argparse.ArgumentParser(add_help=False)
    answering.add_argument("--model", required=True, help="a checkpoint folder or a Hub id")
    answering.add_argument("--device", help="such as cpu or cuda:1 (default: an accelerator if there is one)")
    answering.add_argument("--direct", action="store_true", help="answer without explaining")
    answering.add_argument("--seed", type=int, help="for sampling")
    for name, (kind, text) in GENERATION_FLAGS.items():
        answering.add_argument(*_spellings(name), type=kind, help=text)

    ask = commands.add_parser("ask", parents=[answering], help="ask one question about a photo")
    ask.add_argument("photo", type=Path)
    ask.add_argument("question")
    ask.add_argument("--draw", type=Path, metavar="OUT.png", help="draw the boxes and the sentence")
    ask.add_argument("--json", action="store_true", help="print the whole result as JSON")
    ask.set_defaults(run=_ask)

    predict = commands.add_parser("predict", parents=[answering], help="answer a JSON Lines file of questions")
    predict.add_argument("questions", type=Path)
    predict.add_argument("--output", type=Path, required=True, help="a new JSON Lines file")
    predict.add_argument(*_spellings("batch_size"), type=_positive, default=8)
    predict.set_defaults(run=_predict)

    prepare = commands.add_parser("prepare", help="make train, validation and test records")
    source = prepare.add_mutually_exclusive_group(required=True)
    source.add_argument("annotations", type=Path, nargs="?", help="COCO instances or GQA scene graphs")
    source.add_argument("--shapes", type=_positive, metavar="N", help="or draw N scenes of shapes")
    prepare.add_argument("--output", type=Path, required=True, help="a folder")
    prepare.add_argument("--images", type=Path, help="the photos' folder, if it is not beside the annotations")
    for name in ("validation", "test"):
        prepare.add_argument(f"--{name}", type=float, default=0.1, metavar="SHARE", help="of the photos (default 0.1)")
        prepare.add_argument(*_spellings(f"{name}_ids"), metavar="REGEX", help="split by photo id instead of by share")
    prepare.add_argument(*_spellings("min_area"), type=float, default=0.0, help="cite no box below this share")
    prepare.add_argument(
        *_spellings("partial_labels"), action="store_true", help="objects may be unlabelled: ask no absence or count"
    )
    prepare.add_argument("--seed", type=int, default=0)
    prepare.set_defaults(run=_prepare)

    commands.add_parser("train", help="train or evaluate a model: [RECIPE.yaml] [flags]")
    return parser


def _spellings(name: str) -> tuple[str, str]:
    """Both, as Transformers' own flags allow."""
    return f"--{name}", f"--{name.replace('_', '-')}"


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _load(args: argparse.Namespace) -> tuple["ExplainedVQAPipeline", dict[str, Any]]:
    """The pipeline, and the options of its calls."""
    import transformers

    from .pipeline import load

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    vqa = load(args.model, device=args.device)
    if args.seed is not None:
        transformers.set_seed(args.seed)
    options = {name: getattr(args, name) for name in GENERATION_FLAGS if getattr(args, name) is not None}
    if args.top_p is not None:
        options["do_sample"] = True
    return vqa, {**options, "direct": args.direct}


def _ask(args: argparse.Namespace) -> None:
    from processing_msgen import load_photo

    from .drawing import draw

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
    from PIL import Image
    from tqdm.auto import tqdm

    from .data.records import read_records, write_records
    from .prediction import predict

    if args.output.exists():
        raise FileExistsError(f"{args.output} already exists; remove it or choose another --output")
    total = sum(1 for _ in read_records(args.questions))  # every row is checked before the long part starts
    vqa, options = _load(args)
    vqa(Image.new("RGB", (1, 1)), "?", **options)  # options that no row can meet fail here, not once in each row
    failed = []

    def note_failure(record: dict[str, Any]) -> dict[str, Any]:
        if "error" in record:
            failed.append(f"record {record['id']}: {record['error']}")
        return record

    predictions = predict(vqa, read_records(args.questions), args.batch_size, **options)
    write_records(args.output, map(note_failure, tqdm(predictions, total=total, unit="question", disable=None)))
    if failed:
        print(f"msgen: {len(failed)} of {total} rows failed, the first being {failed[0]}", file=sys.stderr)
    return int(bool(failed))


def _prepare(args: argparse.Namespace) -> None:
    from .data.prepare import Split, prepare_annotations, prepare_shapes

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
    from .training import main as train

    train(args.flags)
