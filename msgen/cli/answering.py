"""The subcommands that run a model: `ask`, `predict`, `calibrate` and `demo`."""

import argparse
import importlib.util
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from processing_msgen import photo_size

from .. import fitting
from ..answering.closed import checked_candidates
from ..calibration import CALIBRATION_FILE, Calibration
from ..checkpoints import DEFAULT
from ..data.records import Record, read_records
from ..data.streaming import reading
from ..drawing import draw
from ..pipeline import ExplainedVQAPipeline, load
from ..prediction import describe_run, predict_all
from .terminal import printable, report_failures

CALL_FLAGS = (
    "num_beams",
    "top_p",
    "max_new_tokens",
    "direct",
    "explanation",
    "candidates",
    "min_score",
    "audit",
    "trace",
)
OPTIMIZE: dict[str, Any] = {"all": True, "lossless": "lossless", "none": False}


def ask(args: argparse.Namespace) -> None:
    photo = args.photo.read_bytes() if args.photo.is_fifo() else args.photo
    photo_size(photo)  # before the wait for the model
    if args.draw is not None and args.draw.exists() and args.draw.samefile(args.photo):
        raise ValueError(f"--draw would overwrite the photo {args.photo}")
    vqa, options = _load(args)
    if args.stream:
        options["stream"] = shown = _JsonLines() if args.json else _Typist()
    result = vqa(image=photo, question=args.question, task=args.task, **options)
    if args.json:
        print(json.dumps(result))
    else:
        if args.stream:
            shown.finish()
        for line in _describe(result, is_explained=args.stream):
            print(printable(line))
    if args.draw is not None:
        args.draw.parent.mkdir(parents=True, exist_ok=True)
        draw(photo, result, args.question or "").save(args.draw)


def predict(args: argparse.Namespace) -> int:
    records = list(read_records(args.questions))  # every row is checked before the long part starts
    if not records:
        raise ValueError(f"{args.questions} has no records")
    return report_failures(run_predictions(args, records)[0])


def run_predictions(args: argparse.Namespace, records: list[Record]) -> tuple[list[Record], dict[str, Any]]:
    """The model's predictions and its settings. Both are also written if there is an `--output`."""
    for record in records if args.candidates == [] else ():
        with reading(f"record {record['id']}"):
            checked_candidates(record.get("candidates"))
    vqa, options = _load(args)
    # Options that no row can meet fail here, not once in each row.
    trial = {"image": Image.new("RGB", (1, 1)), "question": "?", "explanation": "it.", "candidates": ["it"]}
    with warnings.catch_warnings(action="ignore"):
        vqa(trial, **options)
    settings = describe_run(vqa, args.model, options, args.seed)
    return predict_all(vqa, records, args.batch_size, args.output, settings, **options), settings


def calibrate(args: argparse.Namespace) -> None:
    if args.output is None and (args.model == DEFAULT or not Path(args.model).is_dir()):
        raise ValueError(f"{args.model} is not a folder to keep the fit in; name a file as --output")
    if args.output is not None and args.output.exists():
        Calibration.read(args.output)  # only an earlier fit is replaced
    records = [record for path in args.records for record in read_records(path, require_answer=True)]
    for photo in dict.fromkeys(record["image"] for record in records):
        photo_size(photo)
    vqa, options = _load(args)
    report = fitting.calibrate(vqa, records, args.batch_size, **options)
    (output := args.output or Path(args.model, CALIBRATION_FILE)).parent.mkdir(parents=True, exist_ok=True)
    vqa.calibration.write(output)
    print(json.dumps(report, indent=2) if args.json else "\n".join(fitting.format_report(report)))


def demo(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("gradio") is None:
        raise OSError("the demo needs Gradio: pip install 'msgen-vqa[demo]'")
    from ..pages.demo import serve

    vqa, options = _load(args)
    serve(vqa, args.port, **options)


def _load(args: argparse.Namespace) -> tuple[ExplainedVQAPipeline, dict[str, Any]]:
    """The pipeline, and the options of its calls."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use --device {args.device}: {error}") from error
    # Converting the weights to int8 takes longer than it saves on one photo.
    is_exact = args.command == "evaluate" or (args.command == "ask" and not args.audit)
    optimize = OPTIMIZE[args.optimize or ("lossless" if is_exact else "all")]
    fitted = vars(args).get("calibration")
    vqa = load(args.model, device=args.device, base=args.base, optimize=optimize, calibration=fitted)
    if args.seed is not None:
        transformers.set_seed(args.seed)
    options = {name: value for name in CALL_FLAGS if (value := vars(args).get(name)) is not None}
    if options.get("candidates") == []:
        options["candidates"] = True
    return vqa, options | ({} if args.top_p is None else {"do_sample": True})


def _describe(result: dict[str, Any], is_explained: bool) -> list[str]:
    withheld = f"withheld, since its score is {result['score']:.2f}"
    lines = [f"Answer: {withheld if result['answer'] is None else result['answer']}"]
    if result["explanation"] is not None and not is_explained:
        lines.append(f"Because {result['explanation']}")
    lines += [f"  {share:6.1%}  {text}" for text, share in list(result.get("candidates", {}).items())[:10]]
    if audit := result.get("audit"):
        lines.append(f"Evidence test: {audit['verdict']}. {audit['reason']}")
        lines += [f"  {share:6.1%}  {name}" for name, share in audit.items() if isinstance(share, float)]
    if trace := result.get("trace"):
        lines.append("The Selector's probability of the Speaker:")
        lines += [f"  {step['speaker']:6.1%}  {step['token']}" for step in trace["steps"]]
    return lines


class _Typist:
    """Prints an explanation as it grows."""

    def __init__(self) -> None:
        self.typed = ""

    def __call__(self, _: int, partial: dict[str, Any]) -> None:
        text = f"Because {partial['explanation']}" if partial["explanation"] else ""
        print(printable(text[len(self.typed) :]), end="", flush=True)
        self.typed = max(text, self.typed, key=len)

    def finish(self) -> None:
        print(end="\n" * bool(self.typed))


class _JsonLines(_Typist):
    def __call__(self, _: int, partial: dict[str, Any]) -> None:
        print(json.dumps(partial), flush=True)
