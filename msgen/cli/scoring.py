"""`msgen evaluate` and `msgen submission`."""

import argparse
import json

from .. import evaluation
from ..data.records import read_records
from ..metrics import Placeholders, score_predictions
from ..metrics.concepts import read_concepts
from ..metrics.scoring import GROUP_FIELDS, JAVA_SCORES
from ..pages.report import render_report
from ..prediction import settings_file
from .answering import run_predictions
from .terminal import printable, report_failures


def evaluate(args: argparse.Namespace) -> int:
    if args.report is not None and args.report.suffix.lower() != ".html":
        raise ValueError(f"--report writes a page, so its name must end in .html, unlike {args.report}")
    if args.report is not None and args.report.resolve() in [
        p.resolve() for p in (*args.references, args.predictions, args.output) if p
    ]:
        raise ValueError(f"--report would overwrite {args.report}")
    records = [record for path in args.references for record in read_records(path, require_answer=True)]
    evaluation.check_ids(records)
    concepts = args.concepts and read_concepts(args.concepts)
    if unknown := [field for field in args.by if not any(field in record for record in records)]:
        raise ValueError(f"no reference has the field {', '.join(unknown)}")
    if args.predictions is None:
        predictions, settings = run_predictions(args, records)
    elif args.output is not None:
        raise ValueError("--output keeps a --model's predictions; to keep the scores, redirect them")
    else:
        predictions = evaluation.in_order_of(records, list(evaluation.read_predictions(args.predictions)))
        file = settings_file(args.predictions)
        settings = json.loads(file.read_bytes()) if file.exists() else {}
        settings.pop("records", None)  # a digest, for resuming
    rule = Placeholders(args.min_iou, args.placeholder, args.keep_labels)
    by = list(dict.fromkeys([*GROUP_FIELDS, *args.by]))
    scores = score_predictions(predictions, records, rule, concepts, by, () if args.no_java else JAVA_SCORES)
    scores |= evaluation.describe_predictions(predictions, records) | {"settings": settings or None}
    print(json.dumps(scores, indent=2) if args.json else "\n".join(map(printable, evaluation.format_scores(scores))))
    if args.report is not None:
        args.report.parent.mkdir(parents=True, exist_ok=True)
        args.report.write_text(render_report(scores, predictions, records), encoding="utf-8", errors="replace")
    return report_failures(predictions)


def submission(args: argparse.Namespace) -> None:
    if args.output.exists():
        raise FileExistsError(f"{args.output} already exists; remove it or choose another --output")
    records, predictions = list(read_records(args.questions)), list(evaluation.read_predictions(args.predictions))
    text = evaluation.submission(evaluation.in_order_of(records, predictions), args.server)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(text)
