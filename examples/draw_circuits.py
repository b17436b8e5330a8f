"""Draw circuit diagrams with questions, for examples/recipes/circuits.yaml: `python examples/draw_circuits.py DIR`."""

import argparse
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

from msgen.data.english import article
from msgen.data.records import Record, write_records
from processing_msgen import Region, format_notation

SIZE = 448
COLOURS = {"red": "#d62020", "green": "#189038", "blue": "#2050dc"}
# Strokes as x, y, x, y, ..., along a wire that ends at x = -1 and x = 1.
SYMBOLS: dict[str, list[list[float]]] = {
    "resistor": [[-1, 0, -0.75, -0.5, -0.45, 0.5, -0.15, -0.5, 0.15, 0.5, 0.45, -0.5, 0.75, 0.5, 1, 0]],
    "capacitor": [[-1, 0, -0.2, 0], [-0.2, -0.8, -0.2, 0.8], [0.2, -0.8, 0.2, 0.8], [0.2, 0, 1, 0]],
    "diode": [[-1, 0, -0.5, 0], [-0.5, -0.7, 0.5, 0, -0.5, 0.7, -0.5, -0.7], [0.5, -0.7, 0.5, 0.7], [0.5, 0, 1, 0]],
    "switch": [[-1, 0, -0.6, 0, 0.6, -0.8], [0.6, -0.2, 0.6, 0, 1, 0]],
    "fuse": [[-1, 0, 1, 0], [-0.8, -0.4, 0.8, -0.4, 0.8, 0.4, -0.8, 0.4, -0.8, -0.4]],
    "lamp": [
        [-1, 0, -0.7, -0.7, 0, -1, 0.7, -0.7, 1, 0, 0.7, 0.7, 0, 1, -0.7, 0.7, -1, 0],
        [-0.7, -0.7, 0.7, 0.7],
        [-0.7, 0.7, 0.7, -0.7],
    ],
}


def draw_circuit(path: Path, rng: random.Random) -> Iterator[Record]:
    """A loop of wire with three components, and a question on each."""
    image = Image.new("RGB", (SIZE, SIZE), "white")
    pen = ImageDraw.Draw(image)
    left, top, right, bottom = (rng.randint(60, 100) + far * (SIZE - 160) for far in (0, 0, 1, 1))
    corners = [complex(left, top), complex(right, top), complex(right, bottom), complex(left, bottom)]
    parts = dict(zip(rng.sample(range(4), 3), zip(COLOURS, rng.sample(list(SYMBOLS), 3), strict=True), strict=True))

    def stroke(points: list[complex], colour: str) -> None:
        pen.line([(point.real, point.imag) for point in points], colour, 5, "curve")

    for side, (start, end) in enumerate(zip(corners, [*corners[1:], corners[0]], strict=True)):
        if side not in parts:
            stroke([start, end], "black")
            continue
        colour, name = parts[side]
        centre = start + rng.uniform(0.4, 0.6) * (end - start)
        axis = (end - start) / abs(end - start) * rng.uniform(36, 50)
        stroke([start, centre - axis], "black")
        stroke([centre + axis, end], "black")
        lines = [[centre + axis * complex(*xy) for xy in zip(s[::2], s[1::2], strict=True)] for s in SYMBOLS[name]]
        for line in lines:
            stroke(line, COLOURS[colour])
        xs, ys = zip(*((round(point.real), round(point.imag)) for line in lines for point in line), strict=True)
        region = Region(name, (min(xs) - 3, min(ys) - 3, max(xs) + 3, max(ys) + 3))
        yield {
            "image": str(path),
            "question": f"What is the {colour} component?",
            "answer": name,
            "explanation": format_notation([f"the {colour} component is {article(name)}", region]),
        }
    image.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    folder, rng = parser.parse_args().output.resolve(), random.Random(0)
    (folder / "images").mkdir(parents=True)
    train, test = (
        [record for index in indices for record in draw_circuit(folder / f"images/{index}.png", rng)]
        for indices in (range(100), range(100, 140))
    )
    write_records(folder / "train.jsonl", train)
    write_records(folder / "answers.jsonl", ({**record, "explanation": None} for record in train))
    write_records(folder / "test.jsonl", test)
    ((commonest, _),) = Counter(record["answer"] for record in train).most_common(1)
    share = sum(record["answer"] == commonest for record in test) / len(test)
    print(f"{len(train)} training and {len(test)} test questions; always answering {commonest!r} gets {share:.1%}")


if __name__ == "__main__":
    main()
