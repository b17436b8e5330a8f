"""Draw a model's answers to the first questions of a file: `python examples/draw_answers.py MODEL RECORDS OUT.png`."""

import argparse
import itertools
import math

from PIL import Image

import msgen
from msgen.data.records import read_records

COLUMNS, GAP = 3, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "records", "output"):
        parser.add_argument(name)
    parser.add_argument("--count", type=int, default=6, help="how many photos")
    args = parser.parse_args()

    by_photo = itertools.groupby(read_records(args.records), key=lambda record: record["image"])
    questions = (list(group) for _, group in itertools.islice(by_photo, args.count))
    records = [group[index % len(group)] for index, group in enumerate(questions)]
    figures = []
    for record, result in zip(records, msgen.load(args.model)(records), strict=True):
        print(f"{record['question']} {result['answer']}, because {result['explanation']}")
        figures.append(msgen.draw(record["image"], result, record["question"]))

    width, height = (max(sides) + GAP for sides in zip(*(figure.size for figure in figures), strict=True))
    sheet = Image.new("RGB", (GAP + COLUMNS * width, GAP + math.ceil(len(figures) / COLUMNS) * height), "lightgray")
    for index, figure in enumerate(figures):
        sheet.paste(figure, (GAP + index % COLUMNS * width, GAP + index // COLUMNS * height))
    sheet.save(args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
