"""Time MSGeN and the stock Transformers stack in turn, on the same work. Run it on a quiet machine.

Each side lives in a process of its own, which gives its peak memory. The default model's rows need `--gqa`.
"""

import argparse
import functools
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import stock
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA

NEW_TOKENS = 32
SEARCHES = {"greedy": (1, 1), "5 beams": (1, 5), "batch 8, 5 beams": (8, 5)}
DEVICE = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
PHOTO, QUESTION = str(Path(__file__).parents[1] / "examples/photos/coffee.jpg"), "What is next to the cup?"


def clock() -> float:
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


@functools.cache
def paper_model(side: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    if side in ("stock", "florence"):
        return (stock.ResNetBart if side == "stock" else stock.Florence)().to(DEVICE, dtype).eval()
    model: Any = MSGeNForExplainedVQA(MSGeNConfig())
    # A random Selector would end labels at random. This one points at once, so that every label is one word.
    model.selector.register_forward_hook(lambda _, args, output: (-output[0].abs() - 1, output[1]))
    return model.to(DEVICE, dtype if side == "plain" else torch.float32).eval()


@functools.cache
def paper_runner() -> Any:
    from msgen.running import Runner

    return Runner(True)


def two_boxes(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Holds coordinates to a quarter of the tokens."""
    marker = scores.shape[1] - MSGeNConfig.num_bins - 1
    scores[:, marker] = 1e4 if ids.shape[1] in (3, 14) else -torch.inf
    return scores


@torch.no_grad()
def generate(side: str, dtype: torch.dtype, batch: int, beams: int) -> float:
    model = paper_model(side, dtype)
    ids, pixels = torch.randint(10, 9999, (batch, 12)), torch.randn(batch, 3, 384, 384)  # new photos every time
    options: dict[str, Any] = {"num_beams": beams, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    if is_ours := side in ("plain", "tuned"):
        options["logits_processor"] = [two_boxes]
    start = clock()
    if side == "tuned":
        from msgen.photos import Photo

        with paper_runner().reading(model) as read:
            output = read([Photo(photo, (384, 384)) for photo in pixels], ids.tolist()).generate(**options)
    else:
        output = model.generate(input_ids=ids.to(DEVICE), pixel_values=pixels.to(DEVICE), **options)
    seconds = clock() - start
    coordinates = (output >= model.config.coordinate_token_id).sum(1).max() if is_ours else 0
    if output.shape[1] != 1 + NEW_TOKENS or coordinates > NEW_TOKENS // 4:
        raise RuntimeError(f"{side} wrote {output.shape[1] - 1} tokens, with {coordinates} coordinates")
    return seconds


def train(side: str, dtype: torch.dtype, steps: int) -> list[float]:
    """Each batch has two photos with four questions each."""
    torch.manual_seed(0)
    config = MSGeNConfig()
    model = stock.ResNetBart() if side == "stock" else MSGeNForExplainedVQA(config)
    labels = torch.randint(10, 9999, (8, NEW_TOKENS))
    if side != "stock":
        labels[:, [2, 13]] = config.marker_token_id
        labels[:, 4:8] = labels[:, 15:19] = config.coordinate_token_id + torch.tensor([100, 200, 500, 600])

    def collate(rows: list[int]) -> dict[str, torch.Tensor]:
        pixels = torch.randn(2, 3, 384, 384).repeat_interleave(4, 0)
        return {"input_ids": torch.randint(10, 9999, (8, 12)), "pixel_values": pixels, "labels": labels}

    times: list[float] = []

    class Timer(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(clock())

    with tempfile.TemporaryDirectory() as folder:
        quiet: Any = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        args = TrainingArguments(
            folder, max_steps=steps + 1, bf16=dtype == torch.bfloat16, use_cpu=DEVICE == "cpu", **quiet
        )
        Trainer(model, args, collate, list(range(8 * args.max_steps)), callbacks=[Timer()]).train()
    return torch.tensor(times, dtype=torch.float64).diff().tolist()


@functools.cache
def default_model(side: str, dtype: torch.dtype) -> Any:
    if side == "stock":
        return stock.SmolVLM(dtype, DEVICE)
    import msgen

    return msgen.load()


def answer(side: str, dtype: torch.dtype, rows: list[dict[str, Any]], size: int) -> tuple[float, list[int]]:
    """Ours also gives the number of tokens that it wrote, which the donor must then write: each batch's mean."""
    model = default_model(side, dtype)
    start = clock()
    if side == "stock":
        for batch in (rows[first : first + size] for first in range(0, len(rows), size)):
            tokens = round(statistics.fmean(row["tokens"] for row in batch))
            model([row["image"] for row in batch], [row["question"] for row in batch], tokens)
        return clock() - start, []
    from msgen.prediction import predict_all

    with tempfile.TemporaryDirectory() as folder:
        results = predict_all(model, rows, size, Path(folder, "predictions.jsonl"), {}) if size > 1 else model(rows)
    seconds, encode = clock() - start, model.processor.template.encode_target
    return seconds, [len(encode(result["answer"], result["explanation"], (9999, 9999))) for result in results]


def peak_memory() -> float:
    """In GB."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


class Sides(ExitStack):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.pools: dict[str, ProcessPoolExecutor] = {}

    def run(self, side: str, work: Callable[..., Any], *args: Any) -> Any:
        if side not in self.pools:
            self.pools[side] = self.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        return self.pools[side].submit(work, side, self.dtype, *args).result()

    def report(self, name: str, times: dict[str, list[float]]) -> None:
        for side, taken in times.items():
            ratios = sorted(theirs / ours for theirs, ours in zip(times["stock"], taken, strict=True))
            ratio = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})" * (side != "stock")
            memory = f"{self.pools[side].submit(peak_memory).result():.1f} GB" if side in self.pools else ""
            print(f"{name:<26}{side:<9}{statistics.median(taken):8.3f} s {memory:>8}  {ratio}", flush=True)


def time_generation(sides: Sides, args: argparse.Namespace) -> None:
    for name, search in SEARCHES.items():
        names = ("stock", "plain", "tuned", "florence")
        count = args.repeats * (3 if search[0] == 1 else 1)  # short rounds are noisier
        rounds = [[sides.run(side, generate, *search) for side in names] for _ in range(1 + count)]
        sides.report(name, {side: [taken[index] for taken in rounds[1:]] for index, side in enumerate(names)})


def time_training(sides: Sides, args: argparse.Namespace) -> None:
    sides.report("training step", {side: sides.run(side, train, args.repeats) for side in ("stock", "plain")})


def time_default(sides: Sides, args: argparse.Namespace) -> None:
    photos: dict[str, list[dict[str, Any]]] = {}
    for part in ("head", "tail"):
        for key, entry in json.loads((args.gqa / f"ood_testdev_{part}.json").read_bytes()).items():
            path = str(args.gqa / "images" / f"{entry['imageId']}.jpg")
            photos.setdefault(path, []).append({"id": key, "image": path, "question": entry["question"]})
    groups = [photos[path] for path in sorted(photos)]

    def compare(rounds: list[list[dict[str, Any]]], our_size: int, stock_size: int) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {"stock": [], "tuned": []}
        for rows in rounds:
            seconds, counts = sides.run("tuned", answer, rows, our_size)
            rows = [row | {"tokens": count} for row, count in zip(rows, counts, strict=True)]
            times["tuned"].append(seconds)
            times["stock"].append(sides.run("stock", answer, rows, stock_size)[0])
        return times

    singles = [groups.pop()[:1] for _ in range(1 + 3 * args.repeats)]
    compare(singles[:1], 1, 1)  # loads both
    sides.report("one question", compare(singles[1:], 1, 1))
    rounds: list[list[dict[str, Any]]] = [[] for _ in range(args.repeats)]
    for rows in rounds:
        while len(rows) < args.questions / args.repeats:
            rows += groups.pop()
    sides.report(f"predict, {sum(map(len, rounds))} questions", compare(rounds, 32, 32))


def time_commands(sides: Sides, args: argparse.Namespace) -> None:
    def seconds(*command: Any) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    msgen, script = Path(sys.executable).with_name("msgen"), (sys.executable, stock.__file__, PHOTO, QUESTION)
    print(f"msgen --help: {statistics.median(seconds(msgen, '--help') for _ in range(5)):.2f} s")
    with Sides(sides.dtype) as counting:
        _, (tokens,) = counting.run("tuned", answer, [{"image": PHOTO, "question": QUESTION}], 1)
    commands = [(*script, str(tokens), str(sides.dtype).removeprefix("torch.")), (msgen, "ask", PHOTO, QUESTION)]
    theirs, ours = zip(*([seconds(*command) for command in commands] for _ in range(args.repeats)), strict=True)
    sides.report("a first msgen ask", {"stock": list(theirs), "tuned": list(ours)})


@torch.no_grad()
def time_machine(sides: Sides, args: argparse.Namespace) -> None:
    """The processor's best rates, from which the least time for each row follows."""
    from msgen.tuned import int8

    weights, rows, large = torch.ones(3072, 768), torch.ones(2048, 768), torch.ones(2**17, 2048)
    operations, work = 2 * len(rows) * weights.numel(), {}
    work["GFLOP/s in fp32"] = operations, functools.partial(torch.mm, rows, weights.T, out=torch.ones(2048, 3072))
    work["GB/s read"] = large.nbytes, functools.partial(torch.mv, large, large[0])
    if int8.has_int8():
        product = int8.fastest_kernel()(weights.char(), torch.ones(3072), torch.ones(3072))
        work["GOP/s in int8"] = operations, functools.partial(product, rows.byte())
    for unit, (amount, run) in work.items():
        print(f"{amount / min(timeit.repeat(run, number=1, repeat=20)) / 1e9:.0f} {unit}")


def main() -> None:
    from msgen.hardware import fastest_dtype, named_dtype

    parts = {"generate": time_generation, "train": time_training, "default": time_default, "commands": time_commands}
    parts["machine"] = time_machine
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--gqa", type=Path, help="a folder with ood_testdev_head.json, ood_testdev_tail.json and images/"
    )
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", type=named_dtype, default=fastest_dtype(False), help="for all but the tuned path")
    args = parser.parse_args()
    print(f"{DEVICE}, {torch.get_num_threads()} threads, {args.dtype}")
    for name in args.only:
        if name == "default" and args.gqa is None:
            print("The default model's rows need --gqa.")
            continue
        with Sides(args.dtype) as sides:
            parts[name](sides, args)


if __name__ == "__main__":
    main()
