"""Fitting a model's scores on validation records, through the pipeline that will use them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from processing_msgen import find_regions

from .calibration import Calibration, Evidence, apply_fit, fit_logistic, weight_sample
from .data.records import Record, references
from .metrics.answers import answer_score, normalise
from .metrics.confidence import confidence_scores, format_confidence
from .metrics.grounding import box_iou
from .pipeline import ExplainedVQAPipeline
from .prediction import photo_key, photo_order
from .tasks import task_of

MIN_CASES, FOLDS = 50, 5


class TooFewCases(ValueError):
    """No kind of score can be fitted."""


class Case(NamedTuple):
    kind: str
    evidence: Evidence
    outcome: float
    photo: Any


def calibrate(
    vqa: ExplainedVQAPipeline, records: Sequence[Record], batch_size: int = 32, **options: Any
) -> dict[str, dict[str, Any]]:
    """Fit `vqa.calibration`, which `save_pretrained` keeps. `options` are those of the calls that will use it.

    Returns:
        For each kind of score that had enough cases, its quality on photos that the fit has not seen.
    """
    cases: list[Case] = []
    with tqdm(total=len(records), desc="Fitting the scores", unit="question", disable=None) as progress:
        for batch in itertools.batched(photo_order(records), batch_size, strict=False):
            cases += _cases(vqa, [records[index] for index in batch], options)
            progress.update(len(batch))
    fits, report = fit_cases(cases)
    sample = [float(f"{value:.4g}") for value in weight_sample(vqa.model)]
    vqa.calibration = Calibration(fits, sample, vqa.sampling(options))
    return report


def fit_cases(cases: Sequence[Case]) -> tuple[dict[str, dict[str, float]], dict[str, dict[str, Any]]]:
    kinds = defaultdict(list)
    for case in cases:
        kinds[case.kind].append(case)
    enough = {
        kind: group
        for kind, group in kinds.items()
        if len(group) >= MIN_CASES and len({c.photo for c in group}) >= FOLDS
    }
    if not enough:
        raise TooFewCases(f"fitting scores takes at least {MIN_CASES} answered questions, on {FOLDS} or more photos")
    return {kind: _fit(group) for kind, group in enough.items()}, {
        kind: _cross_fitted(group) for kind, group in enough.items()
    }


def format_report(report: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "On photos that each fit has not seen:"
    yield from (f"  {kind:<10}{found['count']:>7} cases: {format_confidence(found)}" for kind, found in report.items())


def box_outcome(region: dict[str, Any], record: Record) -> bool | None:
    """Whether it has IoU ≥ 0.5 with a reference box of its label. `None` if the references do not box such a thing."""
    regions = [other for text in references(record, "explanation") for other in find_regions(text)]
    boxes = [box for label, box in regions if not region["label"] or normalise(label) == normalise(region["label"])]
    return bool((box_iou([region["box"]], boxes) >= 0.5).any()) if boxes else None


def _cases(vqa: ExplainedVQAPipeline, records: list[Record], options: dict[str, Any]) -> Iterator[Case]:
    config: Any = vqa.model.config
    for direct in [True] if config.direct_task else [False, True] if config.knows_direct_task else [False]:
        results = vqa(records, batch_size=len(records), direct=direct, evidence=True, **options)
        for record, result in zip(records, results, strict=True):
            answers, photo = references(record, "answer"), photo_key(record["image"])
            if answers and task_of(record["question"]) == "answer":
                outcome = answer_score(result["answer"], answers)
                yield Case("direct" if direct else "explained", result["evidence"], outcome, photo)
            for region in result["regions"]:
                if (is_hit := box_outcome(region, record)) is not None:
                    yield Case("box", region["evidence"], is_hit, photo)


def _fit(cases: Sequence[Case]) -> dict[str, float]:
    return fit_logistic([case.evidence for case in cases], [case.outcome for case in cases])


def _cross_fitted(cases: Sequence[Case]) -> dict[str, Any]:
    folds = dict(zip(dict.fromkeys(case.photo for case in cases), itertools.cycle(range(FOLDS))))
    fits = [_fit([case for case in cases if folds[case.photo] != fold]) for fold in range(FOLDS)]
    scores = [apply_fit(fits[folds[case.photo]], case.evidence) for case in cases]
    return confidence_scores(scores, [case.outcome for case in cases])
