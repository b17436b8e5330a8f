"""The training script."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import set_seed

from processing_msgen import MSGeNProcessor

from ..building import hub_ids
from ..calibration import CALIBRATION_FILE
from .arguments import DataArguments, ModelArguments, MSGeNTrainingArguments, parse_arguments
from .batching import MSGeNCollator, PhotoGroups
from .checks import check_records, shared_photos
from .data import add_direct_task, distinct_photos, load_splits
from .models import adapt, make_model
from .output import claim_output, holds_run, write_json
from .pointer import train_pointer
from .refitting import refit_scores
from .self_explanation import add_explained, explain_rows, unexplained_rows
from .trainer import MSGeNTrainer
from .vision_cache import VisionCache

logger = logging.getLogger(__name__)

DIRECT_TASK_RATIO = 0.1
EXPLANATIONS_FILE = "self_explanations.json"


def main(argv: Sequence[str]) -> None:
    """Train on the training data if there is any, save the model, and evaluate it on the validation data."""
    model_args, settings, data_args, args = parse_arguments(argv)
    if args.label_smoothing_factor:  # the model smooths; Trainer would withhold the labels from it
        settings["label_smoothing"], args.label_smoothing_factor = args.label_smoothing_factor, 0.0
    with args.main_process_first():
        splits = load_splits(data_args, args.seed)
    run = _Run(model_args, settings, data_args, args, splits)
    if "train" in splits and args.do_train is not False:
        with claim_output(args, run.identity()) as checkpoint:
            run.train(checkpoint)
    elif args.do_train or "validation" not in splits or model_args.model_name_or_path is None:
        raise ValueError("give --train_file or --dataset_name; or, to evaluate, --model_name_or_path and its data")
    else:
        run.evaluate()


@dataclasses.dataclass
class _Run:
    model_args: ModelArguments
    settings: dict[str, Any]
    data_args: DataArguments
    args: MSGeNTrainingArguments
    splits: dict[str, Dataset]

    def identity(self) -> dict[str, Any]:
        """A resumed run may still go on for longer, and log, save and evaluate otherwise."""
        data, args, digest = self.data_args, self.args, hashlib.sha256()
        for batch in self.splits["train"].select_columns(["question", "answer", "explanation"]).iter(10_000):
            digest.update(json.dumps(batch).encode())
        return {
            **{
                name: value for name, value in vars(self.model_args).items() if name not in ("base", "config_overrides")
            },
            "config": self.settings,
            "training data": digest.hexdigest(),
            **{
                name: getattr(data, name) for name in ("questions_per_photo", "direct_task_ratio", "max_self_explained")
            },
            **{name: getattr(args, name) for name in ("seed", "learning_rate", "new_parameters_learning_rate")},
            "total batch size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        }

    def train(self, checkpoint: str | None) -> None:
        args, model_args, data_args = self.args, self.model_args, self.data_args
        set_seed(args.seed)
        if checkpoint is not None:
            base = model_args.base if model_args.use_peft else None
            model_args = dataclasses.replace(model_args, model_name_or_path=checkpoint, base=base, from_scratch=False)
        model, processor = make_model(model_args, self.settings, self.splits["train"])
        self._check(model, processor)
        if args.pointer_epochs and (model.proposer is None or data_args.vision_cache_dir is None):
            raise ValueError("--pointer_epochs needs box proposals and --vision_cache_dir")
        model.config.knows_direct_task = bool(
            model.config.direct_task or self._direct_task_ratio(model) or unexplained_rows(self.splits["train"], 1, 0)
        )
        if model_args.use_peft:
            model = adapt(model, processor, model_args.lora_r, args)
        if model_args.freeze_vision:
            model.encoder.vision.backbone.requires_grad_(False)
        collator = self._collator(model, processor)
        records = self._training_records(model, collator, checkpoint)
        if args.pointer_epochs and checkpoint is None:
            train_pointer(model, collator, self.splits.get("pointer", self.splits["train"]), args)

        if args.should_save:
            Path(str(args.output_dir), CALIBRATION_FILE).unlink(missing_ok=True)
        trainer = self._trainer(model, collator, records)
        metrics = trainer.train(resume_from_checkpoint=checkpoint).metrics
        trainer.save_model(_internal_call=True)  # without a push, which waits for the scores
        trainer.save_state()
        trainer.save_metrics("train", metrics)
        if "validation" in self.splits:
            trainer.save_metrics("eval", _evaluated(trainer))
            if args.should_save:
                refit_scores(args, self.splits["validation"], data_args.max_calibration_samples)
        if args.push_to_hub:
            names = hub_ids(data_args.dataset_name) if not data_args.train_file else []
            trainer.push_to_hub(data=" of ".join([f"{len(self.splits['train']):,} records", *names]))

    def evaluate(self) -> None:
        self.splits, self.args.push_to_hub = {"validation": self.splits["validation"]}, False
        set_seed(self.args.seed)
        model, processor = make_model(dataclasses.replace(self.model_args, use_peft=False), self.settings, None)
        self._check(model, processor)
        trainer = self._trainer(model, self._collator(model, processor), None)
        metrics = _evaluated(trainer)
        if not holds_run(str(self.args.output_dir)):  # whose own scores must stay
            trainer.save_metrics("eval", metrics)

    def _trainer(self, model: Any, collator: MSGeNCollator, records: Any) -> MSGeNTrainer:
        data = {"data_collator": collator, "train_dataset": records, "eval_dataset": self.splits.get("validation")}
        return MSGeNTrainer(model, self.args, processing_class=collator.processor, **data)

    def _check(self, model: Any, processor: MSGeNProcessor) -> None:
        splits = self.splits
        counts = {name: check_records(split, name, processor, model.config) for name, split in splits.items()}
        if "train" not in splits or not self.args.should_log:
            return
        small, total = counts["train"]
        if total:
            advice = "; a larger image_size would help the Pointer with those" if small > total / 10 else ""
            print(f"{small} of {total} training boxes are narrower or lower than a patch{advice}")
        trained = [splits[name] for name in ("train", "pointer") if name in splits and "validation" in splits]
        if shared := sorted({name for split in trained for name in shared_photos(split, splits["validation"])}):
            logger.warning(
                "%d validation photos are also in the training data, so validation scores will be too good: %s",
                len(shared),
                ", ".join(shared[:5] + ["..."] * (len(shared) > 5)),
            )

    def _collator(self, model: Any, processor: MSGeNProcessor) -> MSGeNCollator:
        if self.data_args.vision_cache_dir is None:
            return MSGeNCollator(processor)
        cache = VisionCache(self.data_args.vision_cache_dir, model, processor)
        if "train" in self.splits and any(value.requires_grad for value in model.encoder.vision.backbone.parameters()):
            raise ValueError("--vision_cache_dir needs a frozen vision tower: add --freeze_vision or --use_peft")
        model.to(self.args.device)
        with self.args.main_process_first():
            for name, split in self.splits.items():
                for photo, _ in tqdm(distinct_photos(split), desc=f"Encoding the {name} photos", disable=None):
                    cache.add(photo, model)
        return MSGeNCollator(processor, cache)

    def _direct_task_ratio(self, model: Any) -> float:
        ratio = self.data_args.direct_task_ratio
        return (0.0 if model.config.recipe == "paper" else DIRECT_TASK_RATIO) if ratio is None else ratio

    def _training_records(self, model: Any, collator: MSGeNCollator, checkpoint: str | None) -> Any:
        records = source = self.splits["train"]
        if not model.config.direct_task:
            ratio = self._direct_task_ratio(model)
            explanations = self._self_explanations(model, collator, checkpoint)
            with self.args.main_process_first():
                records = add_explained(add_direct_task(source, ratio, self.args.seed), source, explanations)
        size = self.data_args.questions_per_photo
        return records if size is None else PhotoGroups(records, size, self.args.seed)

    def _self_explanations(self, model: Any, collator: MSGeNCollator, checkpoint: str | None) -> dict[int, str]:
        """They are kept in the output, since a resumed model is no longer the one that gave them."""
        args, records = self.args, self.splits["train"]
        limit = 0 if self.model_args.model_name_or_path is None else self.data_args.max_self_explained
        if not (limit and (rows := unexplained_rows(records, limit, args.seed))):
            return {}
        if checkpoint is not None:
            found = dict(json.loads(Path(checkpoint).with_name(EXPLANATIONS_FILE).read_bytes()))
        else:
            with torch.autocast(args.device.type, torch.bfloat16, enabled=args.bf16):
                found = explain_rows(model.to(args.device).eval(), collator, records, rows)
        if args.should_save:
            write_json(Path(str(args.output_dir), EXPLANATIONS_FILE), list(found.items()))
            print(f"The model explained {len(found)} of {len(rows)} answers that had no explanation")
        return found


def _evaluated(trainer: MSGeNTrainer) -> dict[str, float]:
    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    return metrics
