"""Fitting the scores of a model that has just been saved."""

import random
from pathlib import Path

from datasets import Dataset
from transformers import TrainingArguments

from ..calibration import CALIBRATION_FILE
from ..fitting import MIN_CASES, TooFewCases, calibrate, format_report
from ..pipeline import load
from .data import photo_source


def refit_scores(args: TrainingArguments, validation: Dataset, limit: int) -> None:
    """On the saved files, through the path that users run."""
    rows = sorted(random.Random(args.seed).sample(range(len(validation)), min(limit, len(validation))))
    if len(rows) < MIN_CASES:
        if limit:
            print(f"The scores stay unfitted: that takes {MIN_CASES} validation records")
        return
    records = [record | {"image": photo_source(record["image"])} for record in validation.select(rows)]
    vqa = load(Path(str(args.output_dir)), device=args.device)
    vqa.device = vqa.model.to(args.device).device  # among several processes, Pipeline moves nothing
    try:
        report = calibrate(vqa, records, args.per_device_eval_batch_size)
    except TooFewCases as reason:
        print(f"The scores stay unfitted: {reason}")
        return
    vqa.calibration.write(Path(str(args.output_dir), CALIBRATION_FILE))
    print("Fitted the scores.", *format_report(report), sep="\n")
