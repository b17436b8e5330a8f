"""The `msgen` command. Its parser stands outside the package, so that help does not wait for torch."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    # Training has a parser of its own.
    is_training = argv[:1] == ["train"]
    args = argparse.Namespace(command="train", flags=argv[1:]) if is_training else _parser().parse_args(argv)
    from msgen.cli import run

    return run(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="msgen", description="Answer questions about photos, with words and boxes.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    answering = argparse.ArgumentParser(add_help=False)
    answering.add_argument("--model", default="default", help="a folder or a Hub id, in place of the default model")
    answering.add_argument("--base", help="for an adapter: where its base is, if not where it was in training")
    answering.add_argument("--device", help="such as cpu or cuda:1 (default: an accelerator if there is one)")
    answering.add_argument("--direct", action="store_true", help="answer without explaining")
    answering.add_argument("--seed", type=int, help="for sampling")
    answering.add_argument(*_spellings("num_beams"), type=_positive, help="search with this many beams")
    answering.add_argument(*_spellings("top_p"), type=_share, help="sample from the nucleus of this probability")
    answering.add_argument(*_spellings("max_new_tokens"), type=_positive, help="the length limit")

    ask = commands.add_parser("ask", parents=[answering], help="ask one question about a photo")
    ask.add_argument("photo", type=Path)
    ask.add_argument("question")
    ask.add_argument("--draw", type=Path, metavar="OUT.png", help="draw the boxes and the sentence")
    ask.add_argument("--json", action="store_true", help="print the whole result as JSON")

    predict = commands.add_parser("predict", parents=[answering], help="answer a JSON Lines file of questions")
    predict.add_argument("questions", type=Path)
    predict.add_argument("--output", type=Path, required=True, help="a new JSON Lines file")
    predict.add_argument(*_spellings("batch_size"), type=_positive, default=8)

    prepare = commands.add_parser("prepare", help="make train, validation and test records")
    source = prepare.add_mutually_exclusive_group(required=True)
    source.add_argument("annotations", type=Path, nargs="?", help="COCO instances or GQA scene graphs")
    source.add_argument("--shapes", type=_positive, metavar="N", help="or draw N scenes of shapes")
    prepare.add_argument("--output", type=Path, required=True, help="a folder")
    prepare.add_argument("--images", type=Path, help="the photos' folder, if it is not beside the annotations")
    for name in ("validation", "test"):
        prepare.add_argument(f"--{name}", type=_share, default=0.1, metavar="SHARE", help="of the photos (default 0.1)")
        prepare.add_argument(*_spellings(f"{name}_ids"), metavar="REGEX", help="split by photo id instead of by share")
    prepare.add_argument(*_spellings("min_area"), type=_share, default=0.0, help="cite no box below this share")
    prepare.add_argument(
        *_spellings("partial_labels"), action="store_true", help="objects may be unlabelled: ask no absence or count"
    )
    prepare.add_argument("--seed", type=int, default=0)

    commands.add_parser("train", help="train or evaluate a model: [RECIPE.yaml] [flags]")
    return parser


def _spellings(name: str) -> tuple[str, str]:
    """Both, as Transformers' own flags allow."""
    return f"--{name}", f"--{name.replace('_', '-')}"


def _share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be between 0 and 1")
    return float(text)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
