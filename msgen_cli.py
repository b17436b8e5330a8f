"""The `msgen` command. Its parser stands outside the package, so that help does not wait for torch."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

RECORDS = "JSON Lines, a JSON list, CSV, TSV or Parquet"


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    # Training has a parser of its own.
    is_training = argv[:1] == ["train"]
    args = argparse.Namespace(command="train", flags=argv[1:]) if is_training else _parser().parse_args(argv)
    if (
        "torch" not in sys.modules
    ):  # its import makes a million lasting objects, which the collector would keep visiting
        gc.disable()
        import msgen  # noqa: F401

        gc.freeze()
        atexit.register(gc.unfreeze)  # or extensions report them as leaks
        gc.enable()
    from msgen.cli import run

    return run(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="msgen", description="Answer questions about photos, with words and boxes.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("--model", default="default", help="a folder or a Hub id, in place of the default model")
    running, answering = _running_flags(), _answering_flags()
    batching = argparse.ArgumentParser(add_help=False)
    batching.add_argument(*_spellings("batch_size"), type=_positive, default=32)
    rows = argparse.ArgumentParser(add_help=False, parents=[running, answering, batching])
    rows.add_argument("--explanation", action="store_true", default=None, help="continue each record's explanation")

    ask = commands.add_parser("ask", parents=[model, running, answering], help="ask one question about a photo")
    ask.add_argument("photo", type=Path)
    ask.add_argument("question", nargs="?", help="or the phrase to locate; a caption needs none")
    ask.add_argument("--task", choices=("answer", "caption", "locate"), default="answer")
    ask.add_argument("--explanation", metavar="TEXT", help="continue this one and answer; a full stop closes it")
    ask.add_argument("--stream", action="store_true", help="print words and boxes as they come")
    ask.add_argument("--draw", type=Path, metavar="OUT.png", help="draw the boxes and the sentence")
    ask.add_argument("--json", action="store_true", help="print the whole result as JSON")

    predict = commands.add_parser("predict", parents=[model, rows], help="answer a file of questions")
    predict.add_argument("questions", type=Path, help=RECORDS)
    predict.add_argument("--output", type=Path, required=True, help="a JSON Lines file; a stopped run goes on with it")

    _add_evaluate(commands.add_parser("evaluate", parents=[rows], help="score predictions or a model"))

    calibrate = commands.add_parser("calibrate", parents=[model, running, batching], help="fit a model's scores")
    calibrate.add_argument("records", type=Path, nargs="+", help=f"of photos that it was not trained on: {RECORDS}")
    calibrate.add_argument("--output", type=Path, help="keep the fit in this file, and not in the model's folder")
    calibrate.add_argument("--json", action="store_true", help="print the fit's quality as JSON")

    demo = commands.add_parser("demo", parents=[model, running], help="try a model in the browser")
    demo.add_argument("--port", type=_positive, help="on 127.0.0.1 (default: the first free one from 7860)")

    submission = commands.add_parser("submission", help="write predictions as a test server wants them")
    submission.add_argument("predictions", type=Path)
    submission.add_argument("--questions", type=Path, required=True, help="the records that must all be answered")
    submission.add_argument("--server", choices=("gqa", "vqa"), required=True)
    submission.add_argument("--output", type=Path, required=True, help="a new JSON file")

    _add_prepare(commands.add_parser("prepare", help="make train, validation and test records"))
    commands.add_parser("train", help="train or evaluate a model: [RECIPE.yaml] [flags]")
    return parser


def _running_flags() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--base", help="for an adapter: where its base is, if not where it was in training")
    flags.add_argument("--device", help="such as cpu or cuda:1 (default: an accelerator if there is one)")
    flags.add_argument(
        "--optimize",
        choices=("all", "lossless", "none"),
        help="the tuned path (default: all; lossless to evaluate, or to ask without --audit)",
    )
    flags.add_argument("--seed", type=int, help="for sampling")
    flags.add_argument(*_spellings("num_beams"), type=_positive, help="search with this many beams")
    flags.add_argument(*_spellings("top_p"), type=_share, help="sample from the nucleus of this probability")
    flags.add_argument(*_spellings("max_new_tokens"), type=_positive, help="the length limit")
    return flags


def _answering_flags() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(add_help=False)
    switches = {
        "--direct": "answer without explaining",
        "--audit": "test whether the answer depends on the cited boxes",
        "--trace": "add the Selector's probabilities and the Pointer's attention",
    }
    for name, text in switches.items():
        flags.add_argument(name, action="store_true", default=None, help=text)
    flags.add_argument("--candidates", nargs="*", metavar="ANSWER", help="choose among these, or each record's own")
    flags.add_argument(*_spellings("min_score"), type=_share, help="withhold an answer whose fitted score is lower")
    flags.add_argument("--calibration", type=Path, metavar="FILE", help="fitted scores from `calibrate --output`")
    return flags


def _add_evaluate(evaluate: argparse.ArgumentParser) -> None:
    evaluate.add_argument("--references", type=Path, nargs="+", required=True, help=RECORDS)
    source = evaluate.add_mutually_exclusive_group(required=True)
    source.add_argument("--predictions", type=Path, help="a file with the same ids")
    source.add_argument("--model", help="or `default`, a folder or a Hub id")
    evaluate.add_argument("--output", type=Path, help="keep the model's predictions in this file, as `predict` does")
    evaluate.add_argument("--report", type=Path, metavar="OUT.html", help="also write a page, with the worst mistakes")
    evaluate.add_argument("--json", action="store_true", help="print the scores as JSON")
    evaluate.add_argument("--by", nargs="+", default=[], metavar="FIELD", help="also break accuracy down by these")
    evaluate.add_argument("--concepts", type=Path, metavar="FOLDER", help="GQA-REX's concept lists, for Table 3")
    evaluate.add_argument(*_spellings("no_java"), action="store_true", help="skip METEOR and SPICE")
    rule = evaluate.add_argument_group("boxes in the text scores")
    rule.add_argument(*_spellings("min_iou"), type=_share, default=0.5, help="for two boxes to match (default 0.5)")
    rule.add_argument("--placeholder", default="#{}", help="what replaces a box; {} is its number")
    rule.add_argument(*_spellings("keep_labels"), action="store_true", help="score the labels too")


def _add_prepare(prepare: argparse.ArgumentParser) -> None:
    source = prepare.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "annotations", type=Path, nargs="*", default=[], help="a data set's files or Hub id; or box annotations"
    )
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
    published = prepare.add_argument_group("published data sets")
    published.add_argument(
        "--split", metavar="NAME", help="write one file, NAME.jsonl: every record, or the makers' split of that name"
    )
    published.add_argument("--questions", type=Path, help="for GQA-REX, or for VQA v2's annotations")
    published.add_argument(*_spellings("scene_graphs"), type=Path, help="for GQA-REX")
    published.add_argument("--boxes", type=Path, help="for converted GQA-REX: box/ or grounding_annotation.json")
    published.add_argument("--config", help="of a Hub data set")
    published.add_argument("--unbalanced", action="store_true", help="keep GQA's unbalanced questions")
    published.add_argument(*_spellings("without_photos"), action="store_true", help="do not look for the photos")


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
