"""Paired differences from files of `msgen predict`, with 95% intervals by bootstrap over photos.

Given two files, what the second loses against the first. Given one, made with `--audit`, whether hiding the cited boxes
matters more than hiding random ones.
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from msgen.data.records import Record, first_reference, read_records, references
from msgen.metrics import answer_score, matched_iou
from msgen.metrics.intervals import RESAMPLES, estimate
from processing_msgen import find_regions


def report(name: str, rows: list[tuple[Record, float, float]]) -> None:
    records, first, second = zip(*rows, strict=True)
    photos, gaps = [record["image"] for record in records], [b - a for a, b in zip(first, second, strict=True)]
    a, b, gap = (estimate(values, photos, RESAMPLES) for values in (first, second, gaps))
    low, high = gap.interval or (gap.score, gap.score)
    print(f"{name}: {a.score:.2f} and {b.score:.2f}; {gap.score:+.2f} ({low:+.2f} to {high:+.2f}), n={gap.count}")


def boxes(record: Record) -> list[Any]:
    return [region.box for region in find_regions(first_reference(record, "explanation") or "")]


def compare(records: list[Record], *files: Path) -> None:
    """On the questions that both files answer."""
    first, second = ({(row["image"], row["question"]): row for row in read_records(file)} for file in files)
    keys = ((record, (record["image"], record["question"])) for record in records)
    rows = [(record, first[key], second[key]) for record, key in keys if key in first and key in second]
    marks = [(r, *(answer_score(p["answer"], references(r, "answer")) for p in pair)) for r, *pair in rows]
    report("accuracy", marks)  # type: ignore[arg-type]
    report("matched IoU", [(r, *(matched_iou(boxes(p), boxes(r)) for p in pair)) for r, *pair in rows if boxes(r)])  # type: ignore[misc]
    print(f"the same answer: {100 * sum(a['answer'] == b['answer'] for _, a, b in rows) / len(rows):.1f}%")


def audit(file: Path) -> None:
    rows = [(row, row["audit"]) for row in read_records(file) if row.get("regions")]
    drops = [(row, found["original"] - found["random"], found["original"] - found["hidden"]) for row, found in rows]
    report("drop from hiding random and cited boxes", drops)
    print(Counter(found["verdict"] for _, found in rows).most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions", type=Path)
    parser.add_argument("others", type=Path, nargs="?")
    parser.add_argument("--references", type=Path, nargs="+", default=[], help="for two files")
    args = parser.parse_args()
    if args.others is None:
        audit(args.predictions)
    else:
        compare([record for path in args.references for record in read_records(path)], args.predictions, args.others)


if __name__ == "__main__":
    main()
