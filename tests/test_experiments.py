"""The paper's recipes, a few steps each, from published files to scores; the ablations; and a replaced part."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import published_files as files
import pytest
import torch
from helpers import TINY, make_batch, make_model, make_photos, write_examples
from safetensors.torch import load_file
from transformers import AutoModel

import msgen
from modeling_msgen.heads_msgen import MSGeNPointer
from msgen.data.records import read_records, write_records
from msgen.tasks import CAPTION
from msgen_cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")
ROOT = Path(__file__).parents[1]
SHORT = [
    *("--max_steps=4", "--eval_steps=1", "--save_steps=1", "--save_total_limit=9", "--learning_rate=1e-2", "--use_cpu"),
    *("--per_device_train_batch_size=4", "--gradient_accumulation_steps=1", "--generation_max_length=40"),
]


def run(*words):
    assert main(list(map(str, words))) == 0


def train(recipe, *flags):
    run("train", ROOT / f"examples/recipes/{recipe}.yaml", *SHORT, *flags)


def overrides(**settings):
    return ["--config_overrides", *(f"{name}={json.dumps(value)}" for name, value in settings.items())]


def evaluations(folder):
    state = json.loads(Path(folder, "trainer_state.json").read_text())
    return [entry for entry in state["log_history"] if "eval_loss" in entry]


@pytest.fixture(scope="module")
def phases(tmp_path_factory):
    """The commands of docs/experiments.md, in their own working directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("paper"))
        sets = {name: [getattr(files, name)(folder / "coco")] for name in ("captions", "refcoco", "vqa")}
        for name, flags in (sets | {"rex": files.gqa(folder / "gqa")}).items():
            run("prepare", *flags, "--output", f"runs/data/{name}", "--validation_ids", "7[345]$")
        train("phase_one", "--from_scratch", *overrides(**TINY))
        train("phase_two")
        yield folder


@pytest.fixture
def inside(phases, monkeypatch):
    monkeypatch.chdir(phases)


@pytest.mark.usefixtures("inside")
class TestRecipes:
    def test_the_best_checkpoint_by_cider_is_kept(self):
        for folder in ("runs/phase-one", "runs/phase-two"):
            scores = [entry["eval_cider"] for entry in evaluations(folder)]
            assert scores == [entry["eval_criterion"] for entry in evaluations(folder)]
            kept = load_file(f"{folder}/model.safetensors")
            best = load_file(f"{folder}/checkpoint-{1 + scores.index(max(scores))}/model.safetensors")
            assert all(value.equal(best[name]) for name, value in kept.items())
            assert AutoModel.from_pretrained(folder).config.recipe == "paper"
        assert "eval_box_accuracy" in evaluations("runs/phase-one")[0]

    def test_training_reports_what_evaluate_does(self, capsys):
        flags = ["--references", "runs/data/rex/validation.jsonl", "--max_new_tokens", 39, "--no_java", "--json"]
        run("evaluate", "--model", "runs/phase-two", *flags)
        scores, reported = (
            json.loads(capsys.readouterr().out),
            json.loads(Path("runs/phase-two/eval_results.json").read_text()),
        )
        for name in ("accuracy", "rouge_l", "cider", "union_iou", "matched_iou"):
            assert scores[name] == pytest.approx(reported[f"eval_{name}"])

    def test_vqa_and_the_control_are_chosen_by_accuracy(self, capsys):
        train("vqa_v2")
        assert "The model explained" in capsys.readouterr().out
        train("phase_two", "--output_dir=runs/control", *overrides(direct_task=True))
        for folder in ("runs/vqa-v2", "runs/control"):
            last = evaluations(folder)[-1]
            assert (last["eval_criterion"], "eval_cider" in last) == (last["eval_accuracy"], False)
        assert msgen.load("runs/vqa-v2")(make_photos()[0], "How many mugs?")["explanation"]

    def test_vqa_is_validated_on_the_explained_answers_that_it_will_submit(self):
        for part in make_model(recipe="paper"):  # a random model, whose direct answers are others
            part.save_pretrained("runs/random")
        own = msgen.load("runs/random")(rows := list(read_records("runs/data/vqa/validation.jsonl")), max_length=40)
        write_records("own.jsonl", (row | {"answer": found["answer"]} for row, found in zip(rows, own, strict=True)))
        flags = ["--model_name_or_path=runs/random", "--validation_file=own.jsonl", "--do_train=false"]
        for is_explained in (True, False):
            train("vqa_v2", *flags, "--output_dir=runs/own", f"--eval_explained={is_explained}")
            assert json.loads(Path("runs/own/eval_results.json").read_text())["eval_accuracy"] == 100 * is_explained

    def test_a_variant_is_a_flag_on_both_phases(self):
        variant = {"order": "alpha", "use_box_labels": False, "use_pointer": False}
        train("phase_one", "--from_scratch", "--output_dir=runs/one", "--max_steps=1", *overrides(**TINY, **variant))
        flags = ["--model_name_or_path=runs/one", "--output_dir=runs/two", "--max_steps=1"]
        train("phase_two", *flags, *overrides(**variant))
        config = AutoModel.from_pretrained("runs/two").config
        assert {name: getattr(config, name) for name in variant} == variant

    def test_training_stops_when_validation_does_not_improve(self):
        train("phase_two", "--output_dir=runs/still", "--learning_rate=0", "--early_stopping_patience=1")
        assert [entry["step"] for entry in evaluations("runs/still")] == [1, 2]

    def test_phase_ones_tasks_are_the_pipelines(self, capsys):
        vqa, photos = msgen.load("runs/phase-one"), make_photos()
        captions = vqa(photos, task="caption", max_new_tokens=9)
        assert captions == vqa(photos, CAPTION, direct=True, max_new_tokens=9)
        assert vqa(photos[0], task="caption", max_new_tokens=9) == captions[0]
        assert vqa(photos[0], "left mug", task="locate") == vqa(photos[0], 'Where is "left mug"?')
        for call in ({"question": "Why?", "task": "caption"}, {"task": "locate"}, {"question": "a", "task": "find"}):
            with pytest.raises(ValueError, match=r"no question|and a question|must be one of"):
                vqa(photos[0], **call)
        run("ask", "gqa/images/70.jpg", "--task", "caption", "--model", "runs/phase-one", "--json")
        assert json.loads(capsys.readouterr().out)["explanation"] is None


def test_the_ablations_run_and_report(tmp_path):
    flags = "--variants beta-phase-one default beta --seeds 0 --scenes 40 --held_out 0.1 --max_steps 3 --eval_steps 1"
    command = [sys.executable, ROOT / "benchmarks/ablations.py", "--output", tmp_path, "--jobs=1", *flags.split()]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    scores = json.loads((tmp_path / "default-0.json").read_text())["test"]
    assert f"| Our default recipe, β | {scores['accuracy']:.1f} | {scores['bleu4']:.1f} |" in printed
    assert "the validation scores of the paper's recipe" in printed
    started = json.loads((tmp_path / "beta-phase-one-0/model/run.json").read_text())["model_name_or_path"]
    assert started == str(tmp_path / "beta-phase-one-0/one-model")


def test_a_replaced_pointer_trains_and_reloads_only_as_itself(tmp_path, monkeypatch):
    recipe = {
        "from_scratch": True,
        "config": TINY,
        "max_steps": 2,
        "use_cpu": True,
        "output_dir": str(tmp_path / "model"),
    }
    files.dump(tmp_path / "recipe.yaml", recipe | {"train_file": str(write_examples(tmp_path))})
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "recipe.yaml"), "--config_overrides", "order=alpha"])
    runpy.run_path(str(ROOT / "examples/replace_pointer.py"), run_name="__main__")
    model, processor = msgen.load_checkpoint(tmp_path / "model")
    assert model.config.order == "alpha"
    assert model.pointer.shift.bias.any()  # it starts at zero
    torch.save((batch := dict(make_batch(processor)), model(**batch).logits), tmp_path / "expected.pt")
    script = """if True:
        import pytest, torch
        from transformers import AutoModel
        with pytest.raises(ValueError, match="pointer is a TwoLookPointer"):
            AutoModel.from_pretrained("model", trust_remote_code=True)
        import modeling_msgen
        with pytest.raises(ValueError, match="pointer is a TwoLookPointer"):
            AutoModel.from_pretrained("model")
        import replace_pointer
        batch, logits = torch.load("expected.pt")
        torch.testing.assert_close(AutoModel.from_pretrained("model")(**batch).logits, logits)
    """
    variables = {"PYTHONPATH": str(ROOT / "examples"), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | variables, check=True)


def test_an_assigned_part_with_the_stock_weights_is_not_forgotten(tmp_path):
    class Blind(MSGeNPointer):
        def forward(self, states, patches):
            return super().forward(states, 0 * patches)

    for part in make_model():
        part.save_pretrained(tmp_path / "base")
    model, processor = msgen.load_checkpoint(tmp_path / "base")
    model.pointer = Blind(model.config)
    model.save_pretrained(tmp_path / "full")
    msgen.add_adapter(model).save_pretrained(tmp_path / "adapter")
    for name in ("full", "adapter"):
        processor.save_pretrained(tmp_path / name)
        with pytest.raises(ValueError, match="Blind"):
            msgen.load(tmp_path / name)
