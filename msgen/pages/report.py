"""One self-contained page about a set of predictions. Its size does not grow with their number."""

import heapq
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.records import Record
from ..evaluation import Marked, marked_answers
from ..metrics.confidence import format_confidence, risk_coverage
from ..metrics.scoring import SCORES
from .figures import TEMPLATES, Picture, figure

MISTAKES, CURVE_POINTS, GROUPS, PICTURE_SIDE = 20, 200, 60, 480
COVERAGES = (0.1, 0.25, 0.5, 0.75, 1.0)


def render_report(scores: dict[str, Any], predictions: Sequence[Record], records: Sequence[Record]) -> str:
    """`scores` is what `msgen evaluate --json` prints."""
    marked = marked_answers(predictions, records)
    overall = {
        name: {"score": scores[name], "interval": scores["intervals"].get(name), "count": scores["counts"][name]}
        for name in SCORES
        if scores[name] is not None
    }
    breakdowns = {
        title.replace("_", " ").capitalize(): sorted(groups.items(), key=lambda item: -item[1]["count"])
        for title, groups in scores.items()
        if title.startswith("accuracy_by_") or title.endswith("concept_recall")
    }
    mistakes = heapq.nlargest(MISTAKES, (row for row in marked if row.mark == 0), key=lambda row: row.score)
    return TEMPLATES.get_template("report.html").render(
        scores=scores,
        total=len(records),
        overall=list(overall.items()),
        breakdowns=breakdowns,
        max_groups=GROUPS,
        confidence=scores["confidence"] and format_confidence(scores["confidence"]),
        curve=_curve(marked) if marked else None,
        mistakes=list(map(_mistake, mistakes)),
        settings=json.dumps(scores["settings"], indent=2, ensure_ascii=False) if scores["settings"] else None,
    )


def _curve(marked: list[Marked]) -> dict[str, Any]:
    levels, coverage, risk = risk_coverage([row.score for row in marked], [row.mark for row in marked])
    points, rows = (
        np.unique(coverage.searchsorted(shares)) for shares in (np.linspace(0, 1, CURVE_POINTS)[1:], COVERAGES)
    )
    return {
        "points": list(zip(coverage[points], risk[points], strict=True)),
        "rows": list(zip(levels[rows], coverage[rows], risk[rows], strict=True)),
    }


def _mistake(row: Marked) -> dict[str, Any]:
    try:
        picture, problem = Picture.of(row.record["image"], PICTURE_SIDE), None
    except OSError:  # scoring needs no photos, so they may be elsewhere
        picture, problem = None, "The photo could not be read."
    given, wanted = figure(picture, row.prediction), figure(picture, row.record)
    return {"record": row.record, "score": row.score, "given": given, "wanted": wanted, "problem": problem}
