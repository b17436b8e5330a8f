"""Score a model through the pipeline on what the default is for: real questions, finding things, and saying no.

`--questions` are GQA files. `--records` are those of `msgen prepare`. `--donor` scores the untuned SmolVLM instead.
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

import msgen
from msgen.corpus.donor import BRIEF, Donor, Prompt
from msgen.corpus.sentences import mentions
from msgen.data.records import Record, read_records, write_records
from msgen.hardware import fastest_dtype, named_dtype
from msgen.metrics import box_iou, is_correct
from processing_msgen import find_regions, parse_notation, photo_size

SIZES = {"over 1%": (0.01, 1), "under 1%": (0, 0.01), "1% to 10%": (0.01, 0.1), "over 10%": (0.1, 1)}


def report(name: str, outcomes: Iterable[bool]) -> None:
    if values := list(outcomes):
        print(f"  {name:<44} {100 * statistics.fmean(values):5.1f}   n={len(values)}", flush=True)


def share(record: Record, box: Any) -> float:
    height, width = photo_size(record["image"])
    return float((box[2] - box[0]) * (box[3] - box[1]) / (height * width))


def is_sentence(result: Record) -> bool:
    """At least four words, the answer among them."""
    text = "".join(piece if isinstance(piece, str) else piece.label for piece in parse_notation(result["explanation"]))
    return len(text.split()) >= 4 and mentions(text, result["answer"])


def report_questions(pairs: list[tuple[Record, Record]]) -> None:
    report("exact match", (is_correct(result["answer"], [record["answer"]]) for record, result in pairs))
    explained = [(record, result) for record, result in pairs if result.get("explanation") and result["answer"] != "no"]
    report(
        "has a box under 90% of the photo",
        (any(share(record, region["box"]) < 0.9 for region in result["regions"]) for record, result in explained),
    )
    report("states the answer in a sentence", (is_sentence(r) for _, r in explained if r["answer"] != "yes"))


def report_records(pairs: list[tuple[Record, Record]]) -> None:
    found = []
    for record, result in pairs:
        if record["type"] == "where":
            ((label, box),) = find_regions(record["explanation"])
            boxes = [region["box"] for region in result["regions"] if region["label"] == label][:1]
            found.append((share(record, box), bool((box_iou(boxes, [box]) >= 0.5).any())))
    for name, (low, high) in SIZES.items():
        report(f"where: IoU >= 0.5, {name} of the photo", (hit for area, hit in found if low < area <= high))
    for answer, name in (("yes", "yes, with a box"), ("no", "no, without a box")):
        results = [result for record, result in pairs if (record["type"], record["answer"]) == ("whether", answer)]
        report(f"whether: {name}", (r["answer"] == answer and bool(r["regions"]) == (answer == "yes") for r in results))


def read_questions(paths: list[Path], photo_ids: str) -> list[Record]:
    return [
        {"id": key, "image": str(path.parent / "images" / f"{entry['imageId']}.jpg")}
        | {name: entry[name] for name in ("question", "answer")}
        for path in paths
        for key, entry in json.loads(path.read_bytes()).items()
        if re.search(photo_ids, entry["imageId"])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--donor", help="its name or folder")
    parser.add_argument("--questions", type=Path, nargs="*", default=[])
    parser.add_argument("--photo_ids", default="^n|[01]$", help="the questions' photos; by default, those held out")
    parser.add_argument("--records", type=Path, nargs="*", default=[])
    parser.add_argument("--direct", action="store_true")
    parser.add_argument("--dtype", type=named_dtype, default=fastest_dtype(use_cpu=True))
    parser.add_argument("--vision_cache_dir", default="runs/vision-cache", help="for the donor")
    parser.add_argument("--output", type=Path, help="keep the predictions here")
    args = parser.parse_args()

    sets = {"questions": read_questions(args.questions, args.photo_ids)}
    sets |= {str(path): [r for r in read_records(path) if r["type"] in ("where", "whether")] for path in args.records}
    if args.donor:
        donor = Donor(args.donor, args.vision_cache_dir, args.dtype)
        replies = donor.reply([Prompt(record["image"], record["question"] + BRIEF) for record in sets["questions"]], 12)
        return report_questions([(q, {"answer": a}) for q, a in zip(sets["questions"], replies, strict=True)])

    vqa, kept = msgen.load(args.model, dtype=args.dtype, optimize="lossless", batch_size=32), []
    for name, records in sets.items():
        records.sort(key=lambda record: record["image"])  # a batch encodes each run of one photo once
        results: Any = tqdm(vqa(iter(records), direct=args.direct), total=len(records), disable=None) if records else []
        pairs = list(zip(records, results, strict=True))
        print(name)
        (report_questions if name == "questions" else report_records)(pairs)
        kept += [{**record, "reference": record["answer"], **result} for record, result in pairs]
    if args.output:
        write_records(args.output, kept)


if __name__ == "__main__":
    main()
