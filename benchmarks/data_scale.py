"""The training script's time and peak memory up to the end of its first step, for several numbers of records.

The model is tiny, so that the data accounts for what grows.
"""

import argparse
import io
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

import msgen
from msgen.corpus.lexicon import CATEGORY_OF, COLORS
from msgen.data.records import Record, write_records

QUESTIONS_PER_PHOTO = 13  # as in GQA
VISION = {"layer_type": "basic", "embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
SIZES = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}


def make_records(folder: Path, count: int) -> Iterator[Record]:
    rng, names = random.Random(0), list(CATEGORY_OF)
    Image.new("RGB", (64, 48)).save(photo := io.BytesIO(), "JPEG")
    for index in range(count):
        path = folder / f"{index // QUESTIONS_PER_PHOTO}.jpg"
        if not index % QUESTIONS_PER_PHOTO:
            path.write_bytes(photo.getvalue())
        colour, (name, other, third) = rng.choice(COLORS), rng.sample(names, 3)
        first, second = (tuple(rng.randrange(20) + far for far in (0, 0, 20, 20)) for _ in range(2))
        yield {
            "image": str(path),
            "question": f"What color is the {name} between the {other} and the {third}?",
            "answer": colour,
            "explanation": f"the [{name}]{first} next to the [{other}]{second} is {colour}",
        }


def measure(folder: Path) -> tuple[float, float]:
    """Seconds, and the largest resident size in MB, which counts the pages of mapped files too."""
    flags = ["--model_name_or_path", folder / "model", "--train_file", folder / "train.jsonl", "--max_steps", "1"]
    command = [
        sys.executable,
        "-m",
        "msgen",
        "train",
        *flags,
        "--use_cpu",
        "--output_dir",
        tempfile.mkdtemp(dir=folder),
    ]
    start, variables = time.perf_counter(), {**os.environ, "HF_DATASETS_CACHE": str(folder / "cache")}
    process = subprocess.Popen(list(map(str, command)), env=variables, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("training failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[100_000, 1_000_000])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_records(folder / "train.jsonl", make_records(folder, count))
            tokenizer = msgen.train_tokenizer(f" {word}" for word in [*CATEGORY_OF, *COLORS])
            for part in msgen.from_scratch(tokenizer, image_size=32, vision_config=VISION, **SIZES):
                part.save_pretrained(folder / "model")
            seconds, megabytes = measure(folder)
            print(f"{count:>9,} records: {seconds:5.0f} s, {megabytes:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
