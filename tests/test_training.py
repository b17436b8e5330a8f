import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from helpers import ANSWERS, EXPLANATIONS, TINY, make_batch, make_model, read_lines, write_examples
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import Seq2SeqTrainingArguments

import msgen
from msgen.training import MSGeNTrainer
from msgen.training.arguments import parse_arguments
from msgen.training.data import add_direct_task, load_record_files
from msgen_cli import main

ROOT = Path(__file__).parents[1]


@pytest.fixture
def recipe(tmp_path):
    settings = {
        "train_file": str(write_examples(tmp_path)),
        "output_dir": str(tmp_path / "run"),
        "from_scratch": True,
        "config": {**TINY, "init_std": 0.1},
        "max_steps": 2,
        "learning_rate": 5e-3,
        "use_cpu": True,
    }
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return str(path)


def make_trainer(folder, model, processor, records=None, **arguments):
    arguments = Seq2SeqTrainingArguments(str(folder), use_cpu=True, save_strategy="no", **arguments)
    records = records or load_record_files([str(write_examples(folder))])
    return MSGeNTrainer(model, arguments, processing_class=processor, train_dataset=records, eval_dataset=records)


def test_a_launched_run_learns_its_examples_by_heart(recipe, tmp_path):
    records = tmp_path / "records.jsonl"
    flags = ["--max_steps", "400", "--validation_file", records, "--direct_task_ratio", "1"]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    command = [*launcher, ROOT / "examples/run_msgen.py", recipe, *flags, "--config_overrides", "label_smoothing=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "400/400" in done.stderr  # the progress bar
    assert "3 validation photos are also in the training data" in done.stderr
    scores = json.loads((tmp_path / "run/eval_results.json").read_text())
    assert scores["eval_accuracy"] == 100
    assert scores["eval_matched_iou"] > 90

    vqa = msgen.load(tmp_path / "run")
    examples = [{**record, "image": tmp_path / record["image"]} for record in read_lines(records)]
    assert [(r["answer"], r["explanation"]) for r in vqa(examples)] == list(zip(ANSWERS, EXPLANATIONS, strict=True))
    assert [result["answer"] for result in vqa(examples, direct=True)] == ANSWERS
    assert vqa.model.generation_config.max_length == 128


def test_a_resumed_run_ends_as_an_unbroken_one(recipe, tmp_path, capsys):
    flags = ["--max_steps", "6", "--save_steps", "3", "--per_device_train_batch_size", "2"]
    command = ["train", recipe, *flags, "--new_parameters_learning_rate", "1e-2", "--config_overrides", "dropout=0.1"]
    assert main(command) == 0
    shutil.copytree(tmp_path / "run/checkpoint-3", tmp_path / "broken/checkpoint-3")
    command += ["--output_dir", str(tmp_path / "broken")]
    assert main(command) == 1
    assert "holds another run" in capsys.readouterr().err
    assert main([*command, "--resume_from_checkpoint", "last"]) == 0
    unbroken, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("run", "broken"))
    # A softmax ignores the keys' bias, so its gradient is rounding noise, which Adam magnifies.
    names = [name for name in unbroken if not name.endswith("k_proj.bias")]
    assert_close({name: resumed[name] for name in names}, {name: unbroken[name] for name in names})


def test_accumulation_in_the_trainer_equals_a_large_batch(tmp_path):
    weights = []
    for batch_size, steps in [(3, 1), (1, 3)]:
        model, processor = make_model()
        model.selector.train = lambda mode, selector=model.selector: selector  # no noise
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": steps}
        options = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 1, "max_grad_norm": 0}
        make_trainer(tmp_path, model, processor, **sizes, **options).train()
        weights.append(model.state_dict())
    assert_close(*weights)
    assert not torch.allclose(weights[0]["speaker.fc1.weight"], make_model()[0].speaker.fc1.weight, atol=1e-4)


def test_new_parameters_have_their_own_rate_and_a_frozen_resnet_stays_put(recipe, checkpoint, tmp_path):
    start = ["--from_scratch", "false", "--model_name_or_path", str(checkpoint), "--config_overrides", "init_std=0.02"]
    rates = ["--learning_rate", "1e-4", "--new_parameters_learning_rate", "1e-2", "--max_steps", "1"]
    assert main(["train", recipe, *start, *rates, "--freeze_vision"]) == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (checkpoint, tmp_path / "run"))
    moved = {name: (after[name] - before[name]).abs().max().item() for name in before}
    # Adam's first step is the learning rate.
    assert moved["decoder.layers.0.fc1.weight"] == pytest.approx(1e-4, rel=0.01)
    assert moved["pointer.feed_forward.fc1.weight"] == pytest.approx(1e-2, rel=0.01)
    assert {step for name, step in moved.items() if "backbone" in name} == {0}


def test_a_non_finite_gradient_stops_training_before_the_step(tmp_path):
    model, processor = make_model()
    model.speaker.fc1.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match="step 1 is not finite"):
        make_trainer(tmp_path, model, processor, max_steps=2).train()
    assert all(value.isfinite().all() for value in model.parameters())


def test_a_photo_on_both_sides_is_found_under_another_name(recipe, tmp_path, caplog):
    validation = str(write_examples(tmp_path, "validation.jsonl", seed=1))
    flags = ["train", recipe, "--validation_file", validation, "--generation_max_length", "12", "--output_dir"]
    assert main([*flags, str(tmp_path / "clean")]) == 0
    assert "also in the training data" not in caplog.text
    shutil.copy(tmp_path / "0-2.png", tmp_path / "1-2.png")
    assert main([*flags, str(tmp_path / "leaky")]) == 0
    assert "1 validation photos are also in the training data" in caplog.text
    assert "1-2.png" in caplog.text


def test_training_on_a_data_set_with_embedded_photos(recipe, tmp_path):
    for split, seed in (("train", 0), ("validation", 1)):
        rows = read_lines(write_examples(tmp_path, seed=seed))
        rows = [{**row, "image": {"bytes": (tmp_path / row["image"]).read_bytes(), "path": None}} for row in rows]
        dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
        dataset.to_parquet(tmp_path / "hub" / f"{split}.parquet")
    settings = yaml.safe_load(Path(recipe).read_text())
    del settings["train_file"]
    Path(recipe).write_text(yaml.safe_dump(settings))
    assert main(["train", recipe, "--dataset_name", str(tmp_path / "hub"), "--generation_max_length", "12"]) == 0
    assert {"eval_accuracy", "eval_matched_iou"} <= set(json.loads((tmp_path / "run/eval_results.json").read_text()))


def test_evaluating_a_checkpoint_changes_no_weights(checkpoint, tmp_path):
    flags = ["--validation_file", str(write_examples(tmp_path)), "--output_dir", str(tmp_path / "scores")]
    flags += ["--train_file", flags[1], "--do_train", "false", "--eval_strategy", "steps"]
    assert main(["train", "--model_name_or_path", str(checkpoint), *flags, "--generation_num_beams", "2"]) == 0
    assert {path.name for path in (tmp_path / "scores").iterdir()} == {"eval_results.json", "all_results.json"}


def test_a_worker_gives_the_same_batches(recipe, tmp_path):
    for workers in "01":
        flags = ["--max_steps", "1", "--dataloader_num_workers", workers, "--output_dir", str(tmp_path / workers)]
        assert main(["train", recipe, *flags]) == 0
    assert_close(*(load_file(tmp_path / workers / "model.safetensors") for workers in "01"))


def test_an_edited_file_is_read_again(tmp_path):
    path = write_examples(tmp_path)
    assert load_record_files([str(path)])[0]["answer"] == ["spoon"]
    path.write_text(path.read_text().replace('"spoon"', '"knife"'))
    assert load_record_files([str(path)])[0]["answer"] == ["knife"]


def test_the_direct_task_repeats_records_without_their_explanations(tmp_path):
    dataset = add_direct_task(load_record_files([str(write_examples(tmp_path))]), 0.7, seed=0)
    assert [bool(explanation) for explanation in dataset["explanation"]] == [True] * 3 + [False] * 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("there is no dog", "[dog](500, 500, 600, 600)", "outside the photo"),
        ("there is no dog", "dog " * 200, "reads at most 160"),
        ("1-1.png", "absent.png", "cannot read the photo"),
    ],
    ids=["box", "length", "photo"],
)
def test_a_bad_validation_record_is_named_before_training(recipe, tmp_path, capsys, old, new, message):
    path = write_examples(tmp_path, "validation.jsonl", seed=1)
    path.write_text(path.read_text().replace(old, new))
    assert main(["train", recipe, "--validation_file", str(path)]) == 1
    assert re.search(f"record 001 of the validation data: .*{message}", capsys.readouterr().err)
    assert not (tmp_path / "run/model.safetensors").exists()


def test_recipes_are_read_as_people_write_them(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("learning_rate: 1e-4\nsave_strategy: no\nconfig:\n")
    _, settings, _, args = parse_arguments([str(path), "--config_overrides", "dropout=5e-2"])
    assert (args.learning_rate, args.save_strategy, settings) == (1e-4, "no", {"dropout": 0.05})


@pytest.mark.parametrize(
    ("name", "feature", "is_native"),
    [
        ("AMD EPYC", "avx2", False),
        ("AMD EPYC", "avx512_bf16", True),
        ("Intel Xeon", "avx512_bf16", False),
        ("Intel Xeon", "amx_bf16", True),
    ],
)
def test_a_recipe_can_leave_bf16_to_the_processor(name, feature, is_native, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, feature: True})
    (path := tmp_path / "recipe.yaml").write_text("bf16: auto\nuse_cpu: true\n")
    assert parse_arguments([str(path)])[3].bf16 == is_native
    assert not parse_arguments([str(path), "--bf16", "false"])[3].bf16


def test_frozen_statistics_survive_a_forward_pass_of_a_new_model():
    built, processor = make_model()
    model = type(built)(built.config)
    before = {name: value.clone() for name, value in model.named_buffers()}
    model(**make_batch(processor))
    assert_close(dict(model.named_buffers()), before)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config_overrides", "oder=alpha"], "no setting oder"),
        (["--config_overrides", "recipe=paper", "use_box_prior=true"], "adds nothing to the paper"),
        (["--config_overrides", "vocab_size=5000"], "come from the tokenizer"),
        (["--train_file", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_mistakes_get_a_message(recipe, capsys, flags, message):
    assert main(["train", recipe, *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_shapes_recipe_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["prepare", "--shapes", "30", "--output", "runs/shapes-data"]) == 0
    assert main(["train", str(ROOT / "examples/recipes/shapes.yaml"), "--max_steps", "2"]) == 0
    assert json.loads(Path("runs/shapes/trainer_state.json").read_text())["global_step"] == 2


def test_the_real_photo_recipe_runs(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["prepare", str(real_data / "coco/annotations/instances_train2017.json"), "--output", "data"]) == 0
    files = ["--train_file", "data/train.jsonl", "--validation_file", "data/validation.jsonl"]
    sizes = ["--max_steps", "2", "--per_device_train_batch_size", "2", "--max_eval_samples", "2"]
    assert (
        main(["train", str(ROOT / "examples/recipes/real_photos.yaml"), *files, *sizes, "--save_strategy", "no"]) == 0
    )
    assert msgen.load("runs/real-photos").model.config.patch_sizes == [16, 32]
    shutil.rmtree("runs")  # over 600 MB
