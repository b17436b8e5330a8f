"""Does a model use the photo? Compare it with the median box of each class, and with itself on blank photos.

The records must be those of `msgen prepare`, which have a `type`. Intervals are 95%, by bootstrap over photos.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

import msgen
from msgen.data.records import Record, read_records
from msgen.metrics import box_iou, is_correct
from processing_msgen import find_regions, load_photo


def relative_box(record: Record, box: Sequence[float]) -> np.ndarray:
    return np.divide(box, load_photo(record["image"]).size * 2)


def median_boxes(train: list[Record]) -> dict[str, np.ndarray]:
    """For each class, the median of each edge over the training questions of the same kind."""
    boxes = defaultdict(list)
    for record in train:
        if record["type"] == "where":
            ((label, box),) = find_regions(record["explanation"])
            boxes[label].append(relative_box(record, box))
    overall = np.median(np.concatenate(list(boxes.values())), axis=0)
    return defaultdict(lambda: overall, {label: np.median(group, axis=0) for label, group in boxes.items()})


def compare(name: str, records: list[Record], model: list[bool], baselines: dict[str, list[bool]]) -> None:
    _, photo = np.unique([record["image"] for record in records], return_inverse=True)
    count = photo.max() + 1
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), size=2000)[:, photo]
    cells = [f"{name:<16} n={len(records):<5} model {100 * np.mean(model):5.1f}"]
    for label, baseline in baselines.items():
        gains = 100 * (weights @ (np.array(model, float) - baseline)) / weights.sum(1)
        low, high = np.percentile(gains, [2.5, 97.5])
        cells.append(f"{label} {100 * np.mean(baseline):5.1f} (gain {low:+.1f} to {high:+.1f})")
    print("   ".join(cells))


def report_boxes(records: list[Record], results: list[Record], medians: dict[str, np.ndarray]) -> None:
    asked, found, guessed = [], [], []
    for record, result in zip(records, results, strict=True):
        if record["type"] == "where":
            ((label, box),) = find_regions(record["explanation"])
            asked.append(record)
            found.append(bool((box_iou([region["box"] for region in result["regions"][:1]], [box]) >= 0.5).any()))
            guessed.append(box_iou([medians[label].tolist()], [relative_box(record, box).tolist()]).item() >= 0.5)
    compare("IoU >= 0.5", asked, found, {"median box": guessed})


def report_answers(records: list[Record], answers: dict[str, list[str]]) -> None:
    for kind in [None, *sorted({record["type"] for record in records})]:
        rows = [index for index, record in enumerate(records) if kind in (None, record["type"])]
        correct = {
            name: [is_correct(given[row], [records[row]["answer"]]) for row in rows] for name, given in answers.items()
        }
        compare(kind or "all answers", [records[row] for row in rows], correct.pop("model"), correct)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--train", nargs="+", required=True)
    parser.add_argument("--validation", nargs="+", required=True)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()

    vqa = msgen.load(args.model, dtype=args.dtype, optimize="lossless", batch_size=32)
    train = [record for path in args.train for record in read_records(path)]
    medians = median_boxes(train)
    usual: dict[str, Counter[str]] = defaultdict(Counter)  # by question, and by type for a question never trained on
    for record in train:
        for key in (record["question"], record["type"]):
            usual[key][record["answer"]] += 1

    for path in args.validation:
        records = list(read_records(path))
        results = list(tqdm(vqa(iter(records)), total=len(records), disable=None))
        questions = sorted({record["question"] for record in records})
        blind = dict(zip(questions, vqa(Image.new("RGB", (512, 512), "gray"), questions), strict=True))
        print(path)
        report_boxes(records, results, medians)
        answers = {
            "model": [result["answer"] for result in results],
            "blank photo": [blind[record["question"]]["answer"] for record in records],
            "usual answer": [(usual[r["question"]] or usual[r["type"]]).most_common(1)[0][0] for r in records],
        }
        report_answers(records, answers)


if __name__ == "__main__":
    main()
