"""The training script's flags. A YAML recipe gives defaults, and the command line overrides them."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import HfArgumentParser, Seq2SeqTrainingArguments

from ..adapters import LORA_LEARNING_RATE, LORA_RANK
from ..building import TEXT_DONOR, VISION_DONOR
from ..hardware import fastest_dtype


class _Loader(yaml.SafeLoader):
    """Reads 1e-4 as a number; YAML 1.1 wants 1.0e-4."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789"))


def flag(help: str, **default: Any) -> Any:
    return field(metadata={"help": help}, **default)


@dataclass
class ModelArguments:
    model_name_or_path: str | None = flag(
        default=None, help="An MSGeN checkpoint or adapter to go on from, or `default`."
    )
    base: str | None = flag(default=None, help="Where that adapter's base is, if not where it was in training.")
    text_model_name_or_path: str = flag(default=TEXT_DONOR, help="Otherwise, the BART to warm-start from.")
    vision_model_name_or_path: str = flag(default=VISION_DONOR, help="The ResNet to warm-start from.")
    resnet_stages: list[int] = flag(default_factory=lambda: [3], help="The stages of that ResNet to use.")
    vlm_name_or_path: str | None = flag(default=None, help="Or a SmolVLM, for the vision-language trunk.")
    florence_name_or_path: str | None = flag(default=None, help="Or a Florence-2, for the paper's trunk.")
    from_scratch: bool = flag(default=False, help="Random weights, and a vocabulary learned from the training data.")
    config_overrides: list[str] = field(
        default_factory=list,
        metadata={"help": "MSGeNConfig settings, as in: order=alpha recipe=paper image_size=224", "action": "extend"},
    )
    freeze_vision: bool = flag(default=False, help="Do not train the ResNet or the vision tower.")
    use_peft: bool = flag(default=False, help="Train only LoRA, the heads and the coordinate rows.")
    lora_r: int = flag(default=LORA_RANK, help="The rank of LoRA.")


@dataclass
class DataArguments:
    train_file: list[str] = flag(
        default_factory=list, help="Files of records: JSON Lines, a JSON list, CSV, TSV or Parquet."
    )
    validation_file: list[str] = flag(default_factory=list, help="The same, for evaluation.")
    pointer_file: list[str] = flag(
        default_factory=list, help="Records for --pointer_epochs. Default: the training data."
    )
    vision_cache_dir: str | None = flag(default=None, help="Keep the frozen vision tower's output in this folder.")
    questions_per_photo: int | None = flag(
        default=None, help="Train on groups of up to this many questions on a photo. Batch sizes then count groups."
    )
    dataset_name: str | None = flag(default=None, help="Or a data set with `train` and `validation` splits.")
    dataset_config_name: str | None = None
    max_train_samples: int | None = flag(default=None, help="Use a random sample of this size.")
    max_eval_samples: int | None = flag(default=None, help="Use a random sample of this size.")
    direct_task_ratio: float | None = flag(
        default=None,
        help="The share of explained records that also train the direct task. Default: 0.1, or 0 with recipe=paper.",
    )
    max_calibration_samples: int = flag(
        default=1000, help="After training, fit the scores on up to this many validation records."
    )
    max_self_explained: int = flag(
        default=20_000, help="--model_name_or_path first explains up to this many records that have only an answer."
    )


@dataclass
class MSGeNTrainingArguments(Seq2SeqTrainingArguments):
    new_parameters_learning_rate: float | None = flag(
        default=None, help="The learning rate of the parts that no donor provides. Default: --learning_rate."
    )
    pointer_epochs: float = flag(default=0.0, help="First train the box proposals for this long, from labels alone.")
    pointer_learning_rate: float = flag(default=2e-3, help="The learning rate of those epochs.")
    early_stopping_patience: int | None = flag(
        default=None, help="Stop after this many evaluations without a better --metric_for_best_model."
    )
    eval_explained: bool = flag(
        default=False, help="Evaluate explained answers also on records that have no explanation."
    )
    do_train: bool | None = flag(default=None, help="False only evaluates. Default: train if there is training data.")  # type: ignore[assignment]
    predict_with_generate: bool = flag(default=True, help="Evaluate answers and boxes by generating.")

    @property
    def uses_fsdp(self) -> bool:
        return bool(self.fsdp) or os.environ.get("ACCELERATE_USE_FSDP") == "true"


def parse_arguments(
    argv: Sequence[str],
) -> tuple[ModelArguments, dict[str, Any], DataArguments, MSGeNTrainingArguments]:
    """Parse `[RECIPE.yaml] [flags]`. The second result is the recipe's `config`, with `--config_overrides` applied."""
    classes: Any = (ModelArguments, DataArguments, MSGeNTrainingArguments)
    parser = HfArgumentParser(classes, usage="%(prog)s [RECIPE.yaml] [flags]")
    recipe: dict[str, Any] = {}
    if argv and not argv[0].startswith("-"):
        recipe, argv = read_recipe(Path(argv[0])), argv[1:]
    settings = recipe.pop("config", None) or {}
    if unknown := sorted(set(recipe) - {name for group in classes for name in group.__dataclass_fields__}):
        raise ValueError(f"the recipe has unknown settings: {', '.join(unknown)}")
    for name in ("train_file", "validation_file", "pointer_file", "config_overrides"):
        if isinstance(recipe.get(name), str):
            recipe[name] = [recipe[name]]
    recipe |= {name: "no" for name, value in recipe.items() if name.endswith("_strategy") and value is False}  # in YAML
    if recipe.get("bf16") == "auto":
        flags, _ = parser.parse_known_args(argv, Namespace(use_cpu=recipe.get("use_cpu")))
        recipe["bf16"] = fastest_dtype(flags.use_cpu) == torch.bfloat16
    parser.set_defaults(**{"learning_rate": None, "dataloader_num_workers": -1, **recipe})
    model_args, data_args, training_args = parser.parse_args_into_dataclasses(list(argv), look_for_args_file=False)
    if training_args.learning_rate is None:
        training_args.learning_rate = LORA_LEARNING_RATE if model_args.use_peft else classes[-1].learning_rate
    if training_args.dataloader_num_workers == -1:  # on a CPU they would take cores from the model
        training_args.dataloader_num_workers = 0 if training_args.device.type == "cpu" else min(4, os.cpu_count() or 1)
    for override in model_args.config_overrides:
        name, equals, value = override.partition("=")
        if not equals:
            raise ValueError(f"--config_overrides takes name=value, not {override!r}")
        settings[name] = yaml.load(value, _Loader)
    return model_args, settings, data_args, training_args


def read_recipe(path: Path) -> dict[str, Any]:
    try:
        recipe = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise ValueError(f"{path} must be a YAML recipe that maps flags to values")
    return recipe
