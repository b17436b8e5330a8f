"""Training the vision-language trunk: adapters, the vision cache, grouped questions and the Pointer's own epochs."""

import json
import shutil

import pytest
import yaml
from helpers import ANSWERS, make_batch, make_donor, make_model, read_lines, write_examples
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel

import msgen
from msgen.checkpoints import load_checkpoint
from msgen.metrics import box_iou
from msgen.training.batching import MSGeNCollator, PhotoGroups
from msgen.training.checks import check_records
from msgen.training.data import load_record_files
from msgen.training.vision_cache import VisionCache
from msgen_cli import main
from processing_msgen import find_regions

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")


@pytest.fixture
def recipe(tmp_path):
    settings = {
        "train_file": str(write_examples(tmp_path)),
        "output_dir": str(tmp_path / "run"),
        "vlm_name_or_path": make_donor(),
        "vision_cache_dir": str(tmp_path / "cache"),
        "use_peft": True,
        "questions_per_photo": 4,
        "config": {"neck_dim": 16, "head_dim_multiplier": 2, "dropout": 0.0},
        "pointer_epochs": 2,
        "max_steps": 4,
        "learning_rate": 2e-3,
        "use_cpu": True,
    }
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return str(path)


def test_an_adapter_learns_its_examples_and_saves_as_a_full_checkpoint(recipe, tmp_path, capsys):
    flags = ["--pointer_epochs", "40", "--max_steps", "250", "--new_parameters_learning_rate", "1e-2"]
    assert main(["train", recipe, *flags, "--validation_file", str(tmp_path / "records.jsonl")]) == 0
    assert "0 of 3 training boxes are narrower or lower than a patch" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/eval_results.json").read_text())["eval_accuracy"] == 100
    assert not any(
        "backbone" in name or "lm_head" in name for name in load_file(tmp_path / "run/adapter_model.safetensors")
    )

    vqa = msgen.load(tmp_path / "run")
    assert not isinstance(vqa.model, PeftModel)
    records = [{**record, "image": tmp_path / record["image"]} for record in read_lines(tmp_path / "records.jsonl")]
    results = vqa(records, batch_size=3)
    assert [result["answer"] for result in results] == ANSWERS
    for result, record in zip(results, records, strict=True):
        for region, (label, box) in zip(result["regions"], find_regions(record["explanation"]), strict=True):
            assert region["label"] == label
            assert box_iou([region["box"]], [box]).item() > 0.8

    vqa.save_pretrained(tmp_path / "full")
    batch = make_batch(vqa.processor)
    unmerged, _ = load_checkpoint(tmp_path / "run", merge=False)
    for model in (unmerged.eval(), AutoModel.from_pretrained(tmp_path / "full")):
        assert_close(model(**batch).logits, vqa.model(**batch).logits, atol=0.02, rtol=1e-3)


def test_a_resumed_adapter_ends_as_an_unbroken_one(recipe, tmp_path):
    command = ["train", recipe, "--save_steps", "2", "--per_device_train_batch_size", "2"]
    assert main(command) == 0
    shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "late/checkpoint-2")
    shutil.copytree(tmp_path / "run/pointer/checkpoint-2", tmp_path / "early/pointer/checkpoint-2")
    shutil.copy(tmp_path / "run/run.json", tmp_path / "early")
    expected = load_file(tmp_path / "run/adapter_model.safetensors")
    for name in ("late", "early"):
        assert main([*command, "--output_dir", str(tmp_path / name)]) == 1
        assert main([*command, "--output_dir", str(tmp_path / name), "--resume_from_checkpoint", "last"]) == 0
        assert_close(load_file(tmp_path / name / "adapter_model.safetensors"), expected)


def test_a_trained_adapter_reads_each_token_once(recipe, tmp_path):
    assert main(["train", recipe, "--max_steps", "1"]) == 0
    model, processor = load_checkpoint(tmp_path / "run")
    lengths = []
    model.decoder.register_forward_hook(lambda module, args, output: lengths.append(output[0].shape[1]))
    batch = make_batch(processor)
    ids = model.generate(input_ids=batch["input_ids"], pixel_values=batch["pixel_values"], max_new_tokens=30)
    assert len(lengths) > 1
    assert sum(lengths) < ids.shape[1]


def test_an_adapter_from_a_bf16_run_refuses_another_donor(recipe, tmp_path):
    assert (
        main(["train", recipe, "--bf16", "--max_steps", "1", "--validation_file", str(tmp_path / "records.jsonl")]) == 0
    )
    msgen.load(tmp_path / "run", base=shutil.copytree(make_donor(), tmp_path / "moved"))
    with pytest.raises(ValueError, match="does not hold the weights that the adapter"):
        msgen.load(tmp_path / "run", base=make_donor(seed=1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--use_peft", "false"], "needs a frozen vision tower"),
        (["--config_overrides", "use_box_proposals=false"], "--pointer_epochs needs box proposals"),
        (["--questions_per_photo", "0", "--pointer_epochs", "0"], "at least one question"),
    ],
)
def test_flags_that_do_not_fit_are_refused(recipe, flags, message, capsys):
    assert main(["train", recipe, *flags]) == 1
    assert message in capsys.readouterr().err


def test_cached_features_give_the_loss_of_pixels_and_follow_the_photo_and_the_tower(tmp_path):
    model, processor = make_model(vlm=True, image_size=64)
    records = list(load_record_files([str(write_examples(tmp_path))]))
    cache = VisionCache(tmp_path / "cache", model, processor)
    for _ in range(2):
        for record in records:
            cache.add(record["image"], model)
        cached, plain = MSGeNCollator(processor, cache)(records), MSGeNCollator(processor)(records)
        assert "pixel_values" not in cached
        assert_close(model(**cached).loss, model(**plain).loss)
        shutil.copy(records[2]["image"], records[1]["image"])  # a photo is replaced under its old name
    assert VisionCache(tmp_path / "cache", *make_model(1, vlm=True, image_size=64)).folder != cache.folder


def test_groups_hold_every_record_once_and_one_photo_each(tmp_path):
    path = write_examples(tmp_path)
    rows = [{**row, "id": f"{row['id']}-{copy}"} for copy in range(5) for row in read_lines(path)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    groups = list(PhotoGroups(load_record_files([str(path)]), 4, seed=0))
    assert sorted(map(len, groups)) == [2, 2, 2, 3, 3, 3]
    assert sorted(record["id"] for group in groups for record in group) == sorted(row["id"] for row in rows)
    assert all(len({record["image"] for record in group}) == 1 for group in groups)


def test_small_boxes_are_counted_in_patches(tmp_path):
    records = load_record_files([str(write_examples(tmp_path))])  # the spoon is a sixth of its photo wide
    pairs = [make_model(image_size=8 * grid) for grid in (2, 5, 7)]
    counts = [check_records(records, "train", processor, model.config) for model, processor in pairs]
    assert counts == [(2, 3), (1, 3), (0, 3)]
