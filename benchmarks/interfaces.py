"""Time what surrounds the model, at a usual size and at ten times that."""

import contextlib
import io
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas
from PIL import Image

import msgen
from msgen.data.records import read_records
from msgen.photos import PhotoReader
from msgen_cli import main as command
from processing_msgen import MSGeNImageProcessor, load_photo

ROWS, MEGAPIXELS = 10_000, 5
PHOTO = Path(__file__).parents[1] / "examples/photos/coffee.jpg"
WORDS = ("cup", "spoon", "table", "red", "white", "plate", "dog", "left", "wooden", "small")


def write_files(folder: Path, scale: int) -> None:
    rng, height = random.Random(0), round((scale * MEGAPIXELS * 1e6 * 3 / 4) ** 0.5)
    Image.open(PHOTO).resize((height * 4 // 3, height)).save(folder / "photo.jpg")

    def row(index: int) -> dict[str, Any]:
        a, b, c = rng.sample(WORDS, 3)
        reason = f"the [{a}]({rng.randrange(90)}, 5, 200, 90) by the [{b}](9, {rng.randrange(90)}, 300, 200) is {c}"
        texts = {"question": f"What is the {a}?", "answer": c, "explanation": reason}
        return {"id": f"q{index}", "image": f"{index // 10}.jpg", **texts, "score": rng.random()}

    for name in ("predictions", "records"):
        table = pandas.DataFrame(map(row, range(scale * ROWS)))
        table.to_json(folder / f"{name}.jsonl", orient="records", lines=True)
    table.to_json(folder / "records.json", orient="records")
    table.to_csv(folder / "records.csv", index=False)
    table.to_parquet(folder / "records.parquet")


def works(folder: Path, scale: int) -> dict[str, Callable[[], Any]]:
    photo, processor = folder / "photo.jpg", MSGeNImageProcessor(size={"height": 512, "width": 512})
    records, predictions = (str(folder / f"{name}.jsonl") for name in ("records", "predictions"))
    scoring = ["evaluate", "--references", records, "--predictions", predictions, "--no_java"]
    readers = {
        f"read {kind}": lambda kind=kind: sum(1 for _ in read_records(folder / f"records.{kind}"))
        for kind in ("jsonl", "json", "csv", "parquet")
    }

    def run(*flags: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory(dir=folder) as output:
            if command([flag.replace("OUTPUT", output) for flag in flags]):
                raise RuntimeError(f"msgen {flags[0]} failed")

    return {
        **readers,
        "evaluate --report": lambda: run(*scoring, "--report", "OUTPUT/report.html"),
        "submission": lambda: run(
            "submission", predictions, "--questions", records, "--server", "gqa", "--output", "OUTPUT/a"
        ),
        "prepare --shapes": lambda: run("prepare", "--shapes", str(300 * scale), "--output", "OUTPUT"),
        "photo, processor": lambda: processor([load_photo(photo)]),
        "photo, tuned path": lambda: PhotoReader(processor, may_draft=True)(photo),
        "draw": lambda: msgen.draw(photo, {"answer": "cup", "explanation": "a [cup](9, 9, 900, 900)"}),
    }


def main() -> None:
    found: dict[str, list[float]] = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), scale)
            for name, work in works(Path(folder), scale).items():
                start = time.process_time()
                work()
                found.setdefault(name, []).append(time.process_time() - start)
    print(f"Seconds of processor time for {ROWS:,} rows, {MEGAPIXELS} megapixels or 300 scenes, and for ten times that")
    for name, (usual, large) in found.items():
        print(f"{name:<20}{usual:8.2f}{large:8.2f}{large / usual:7.1f}x")


if __name__ == "__main__":
    main()
