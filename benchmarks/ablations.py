"""The paper's Table 1 on shape scenes: its six variants, an answer-only control, phase one, and our default recipe.

Finished runs are kept and unfinished ones resume, so the command can be stopped and repeated.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, set_seed

import msgen
from msgen.data.prepare import Split, prepare_shapes
from msgen.data.records import read_records, write_records
from msgen.data.shapes import phase_one_records
from msgen.metrics import score_predictions
from msgen.prediction import predict
from msgen.training import main as train
from msgen.training.arguments import read_recipe
from msgen.training.data import load_record_files
from msgen.training.models import training_texts

RECIPE = Path(__file__).parents[1] / "examples/recipes/ablation.yaml"
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "beta": ("MSGeN β", {}),
    "default": ("Our default recipe, β", {"recipe": "default"}),
    "beta-phase-one": ("β after phase one", {}),
    "control": ("Answers only", {"direct_task": True}),
    "alpha": ("MSGeN α", {"order": "alpha"}),
    "beta-no-cls": ("β w/o cls", {"use_box_labels": False}),
    "beta-no-pi": ("β w/o π", {"use_pointer": False}),
    "alpha-no-cls": ("α w/o cls", {"order": "alpha", "use_box_labels": False}),
    "alpha-no-pi": ("α w/o π", {"order": "alpha", "use_pointer": False}),
}
COLUMNS = ("accuracy", "bleu4", "rouge_l", "cider", "union_iou", "matched_iou")
REACHED = ("accuracy", "cider", "union_iou")  # the default must match the paper's recipe on all of these


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scenes", type=int, default=20_000)
    parser.add_argument("--held_out", type=float, default=0.01, help="the share for validation; twice that for tests")
    parser.add_argument("--max_steps", type=int, default=3000, help="phase one takes a third as many more")
    parser.add_argument("--eval_steps", type=int, default=250)
    parser.add_argument("--patience", type=int, default=6, help="evaluations without a better CIDEr")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, on a thread each")
    return parser.parse_args()


def prepare(args: argparse.Namespace) -> None:
    data, settings = args.output / "data", args.output / "settings.json"
    fixed = {name: vars(args)[name] for name in ("scenes", "held_out", "max_steps", "eval_steps", "patience")}
    if settings.exists():
        if (saved := json.loads(settings.read_bytes())) != fixed:
            raise SystemExit(f"{args.output} holds runs with {saved}; choose another --output")
        return
    prepare_shapes(args.scenes, data, Split(args.held_out, 2 * args.held_out))
    for split in ("train", "validation"):
        scenes = dict.fromkeys(int(Path(record["image"]).stem) for record in read_records(data / f"{split}.jsonl"))
        records = (record for index in scenes for record in phase_one_records(index, 0, data.resolve() / "images"))
        write_records(data / f"one-{split}.jsonl", records)
    # One vocabulary for both phases, or a model from phase one would read the questions in smaller pieces.
    texts = training_texts(load_record_files([str(data / f"{name}.jsonl") for name in ("train", "one-train")]))
    msgen.train_tokenizer(texts).save_pretrained(data / "tokenizer")
    settings.write_text(json.dumps(fixed))


def run(args: argparse.Namespace, variant: str, seed: int) -> dict[str, Any]:
    data, folder = args.output / "data", args.output / f"{variant}-{seed}"
    if (result := args.output / f"{variant}-{seed}.json").exists():
        return json.loads(result.read_bytes())
    torch.set_num_threads(1)
    set_seed(seed)
    changes, recipe = VARIANTS[variant][1], read_recipe(RECIPE)
    start, tokenizer = folder / "start", AutoTokenizer.from_pretrained(data / "tokenizer")
    for part in msgen.from_scratch(tokenizer, **recipe["config"] | changes):
        part.save_pretrained(start)
    phases = [("one-", args.max_steps // 3)] * variant.endswith("phase-one") + [("", args.max_steps)]
    with (folder / "log.txt").open("a") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        for prefix, steps in phases:
            flags = {
                **{f"{split}_file": data / f"{prefix}{split}.jsonl" for split in ("train", "validation")},
                **{"model_name_or_path": start, "output_dir": (start := folder / f"{prefix}model")},
                **{"max_steps": steps, "eval_steps": args.eval_steps, "save_steps": args.eval_steps},
                **{"early_stopping_patience": args.patience, "seed": seed, "resume_from_checkpoint": "last"},
            }
            overrides = ["--config_overrides", *(f"{key}={value}" for key, value in changes.items())] * bool(changes)
            train([str(RECIPE), *(f"--{name}={value}" for name, value in flags.items()), *overrides])
        records = list(read_records(data / "test.jsonl"))
        predictions = list(
            predict(msgen.load(start, optimize="lossless"), records, 256, max_length=recipe["generation_max_length"])
        )
    state = json.loads((start / "trainer_state.json").read_bytes())
    size = recipe["per_device_train_batch_size"]
    curve = [entry | {"examples": size * entry["step"]} for entry in state["log_history"] if "eval_loss" in entry]
    outcome = {
        "test": score_predictions(predictions, records, java=()),
        "curve": curve,
        "best": next(entry for entry in curve if entry["step"] == state["best_global_step"]),
    }
    result.write_text(json.dumps(outcome))
    print(f"{variant}, seed {seed}: accuracy {outcome['test']['accuracy']:.1f}", flush=True)
    return outcome


def examples_to_reach(curve: list[dict[str, float]], goal: dict[str, float]) -> float | None:
    reached = (entry for entry in curve if all(entry[f"eval_{name}"] >= goal[f"eval_{name}"] for name in REACHED))
    return next((entry["examples"] for entry in reached), None)


def spread(values: list[Any]) -> str:
    if None in values:
        return ""
    return f"{statistics.fmean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


def report(results: dict[str, list[dict[str, Any]]]) -> None:
    print(f"| | {' | '.join(COLUMNS)} | thousands of examples |\n|---|" + "--:|" * (len(COLUMNS) + 1))
    for variant, runs in results.items():
        cells = [spread([outcome["test"][name] for outcome in runs]) for name in COLUMNS]
        cells.append(spread([outcome["best"]["examples"] / 1000 for outcome in runs]))
        print(f"| {VARIANTS[variant][0]} | {' | '.join(cells)} |")
    for ours, theirs in zip(results.get("default", []), results.get("beta", []), strict=False):
        needed, used = examples_to_reach(ours["curve"], theirs["best"]), theirs["best"]["examples"]
        found = "never reaches" if needed is None else f"needs {needed} examples ({needed / used:.0%}) to reach"
        print(f"The default {found} the validation scores of the paper's recipe after {used}")


def main() -> None:
    args = parse_arguments()
    prepare(args)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {(name, seed): pool.submit(run, args, name, seed) for seed in args.seeds for name in args.variants}
        report({name: [jobs[name, seed].result() for seed in args.seeds] for name in args.variants})


if __name__ == "__main__":
    main()
