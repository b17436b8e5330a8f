"""The training script."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import set_seed
from transformers.trainer_utils import get_last_checkpoint

from processing_msgen import MSGeNProcessor, parse_notation

from ..adapters import add_adapter, cast_parameters
from ..building import from_scratch, train_tokenizer, warm_start
from ..checkpoints import is_adapter, load_checkpoint
from ..smolvlm import from_smolvlm
from .arguments import ModelArguments, MSGeNTrainingArguments, parse_arguments
from .batching import MSGeNCollator, PhotoGroups
from .data import add_direct_task, check_encodable, count_small_boxes, distinct_photos, load_splits, shared_photos
from .pointer import train_pointer
from .trainer import MSGeNTrainer
from .vision_cache import VisionCache

logger = logging.getLogger(__name__)

DIRECT_TASK_RATIO = 0.1


def main(argv: Sequence[str]) -> None:
    """Train on the training data if there is any, save the model, and evaluate it on the validation data."""
    model_args, settings, data_args, args = parse_arguments(argv)
    if args.label_smoothing_factor:  # the model smooths; Trainer would withhold the labels from it
        settings["label_smoothing"], args.label_smoothing_factor = args.label_smoothing_factor, 0.0

    with args.main_process_first():
        splits = load_splits(data_args, args.seed)
    if args.do_train is False:
        splits = {name: split for name, split in splits.items() if name == "validation"}
    train, validation = splits.get("train"), splits.get("validation")
    if train is None and (args.do_train or validation is None or model_args.model_name_or_path is None):
        raise ValueError("give --train_file or --dataset_name; or, to evaluate, --model_name_or_path and its data")
    checkpoint = None if train is None else _checkpoint_to_resume(args)

    set_seed(args.seed)
    if checkpoint is not None:
        model_args = dataclasses.replace(model_args, model_name_or_path=checkpoint, from_scratch=False)
    model, processor = _make_model(model_args, settings, train)
    for name, split in splits.items():
        check_encodable(split, name, processor, model.config.max_position_embeddings)
    if train is not None and args.should_log:
        _report(splits, model.config.grid_size)
    if args.pointer_epochs and train is not None and (model.proposer is None or data_args.vision_cache_dir is None):
        raise ValueError("--pointer_epochs needs box proposals and --vision_cache_dir")

    if model_args.use_peft and not hasattr(model, "peft_config"):
        model = add_adapter(model, model_args.lora_r)
    if model_args.use_peft and args.bf16:  # or autocast would convert them in every step
        cast_parameters((value for value in model.parameters() if not value.requires_grad), torch.bfloat16)
    if model_args.freeze_vision:
        model.encoder.vision.backbone.requires_grad_(False)
    collator = MSGeNCollator(processor)
    if data_args.vision_cache_dir is not None:
        collator.vision_cache = _fill_cache(data_args.vision_cache_dir, model, processor, splits, args)
    if args.pointer_epochs and train is not None and checkpoint is None:
        train_pointer(model, collator, splits.get("pointer", train), args)
    if train is not None and not model.config.direct_task:
        ratio = data_args.direct_task_ratio
        if ratio is None:
            ratio = 0.0 if model.config.recipe == "paper" else DIRECT_TASK_RATIO
        with args.main_process_first():
            train = add_direct_task(train, ratio, args.seed)
    if train is not None and data_args.questions_per_photo is not None:
        train = PhotoGroups(train, data_args.questions_per_photo, args.seed)

    trainer = MSGeNTrainer(
        model, args, processing_class=processor, data_collator=collator, train_dataset=train, eval_dataset=validation
    )
    if train is not None:
        metrics = trainer.train(resume_from_checkpoint=checkpoint).metrics
        trainer.save_model()
        trainer.save_state()
        trainer.save_metrics("train", metrics)
    if validation is not None:
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)


def _report(splits: dict[str, Dataset], grid_size: int) -> None:
    small, total = count_small_boxes(splits["train"], grid_size)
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


def _fill_cache(
    folder: str, model: Any, processor: MSGeNProcessor, splits: dict[str, Dataset], args: MSGeNTrainingArguments
) -> VisionCache:
    cache = VisionCache(folder, model, processor)
    if "train" in splits and any(value.requires_grad for value in model.encoder.vision.backbone.parameters()):
        raise ValueError("--vision_cache_dir needs a frozen vision tower: add --freeze_vision or --use_peft")
    model.to(args.device)
    with args.main_process_first():
        for name, split in splits.items():
            for photo, _ in tqdm(distinct_photos(split), desc=f"Encoding the {name} photos", disable=None):
                cache.add(photo, model)
    return cache


def _checkpoint_to_resume(args: MSGeNTrainingArguments) -> str | None:
    output = str(args.output_dir)
    last = get_last_checkpoint(output) if os.path.isdir(output) else None
    wanted = str(args.resume_from_checkpoint or "false")
    if wanted.lower() not in ("false", "true", "last"):
        return wanted
    if last is not None and wanted.lower() != "false":
        return last
    is_pointing = wanted.lower() == "false" and os.path.isdir(os.path.join(output, "pointer"))
    if last is not None or is_pointing or os.path.exists(os.path.join(output, "config.json")):
        advice = ", or continue it with --resume_from_checkpoint last" if last or is_pointing else ""
        raise FileExistsError(f"{output} holds another run; choose another --output_dir{advice}")
    return None


def _make_model(args: ModelArguments, settings: dict[str, Any], train: Dataset | None) -> tuple[Any, MSGeNProcessor]:
    name = args.model_name_or_path
    if args.use_peft and not (is_adapter(name) if name is not None else args.vlm_name_or_path):
        raise ValueError("--use_peft starts from --vlm_name_or_path, or goes on from an adapter")
    if name is not None:
        if args.from_scratch:
            raise ValueError("--from_scratch and --model_name_or_path exclude each other; add --from_scratch false")
        return load_checkpoint(name, merge=not args.use_peft, **settings)
    if args.vlm_name_or_path is not None:
        if args.from_scratch:
            raise ValueError("--from_scratch and --vlm_name_or_path exclude each other")
        return from_smolvlm(args.vlm_name_or_path, **settings)
    if args.from_scratch:
        return from_scratch(train_tokenizer(_texts(train)), **settings)
    return warm_start(args.text_model_name_or_path, args.vision_model_name_or_path, args.resnet_stages, **settings)


def _texts(dataset: Dataset) -> Iterator[str]:
    for record in dataset.select_columns(["question", "answer", "explanation"]):
        yield from (" " + answer for answer in record["answer"])
        for text in [record["question"], *record["explanation"]]:
            yield " " + "".join(piece if isinstance(piece, str) else piece.label for piece in parse_notation(text))
