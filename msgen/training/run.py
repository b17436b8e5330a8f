"""The training script."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from datasets import Dataset
from transformers import set_seed
from transformers.trainer_utils import get_last_checkpoint

from modeling_msgen import MSGeNForExplainedVQA
from processing_msgen import MSGeNProcessor, parse_notation

from ..building import from_scratch, train_tokenizer, warm_start
from ..checkpoints import load_checkpoint
from .arguments import ModelArguments, MSGeNTrainingArguments, parse_arguments
from .data import add_direct_task, check_encodable, load_splits, shared_photos
from .trainer import MSGeNTrainer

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
        splits.pop("train", None)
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
    if train and validation and args.should_log and (shared := shared_photos(train, validation)):
        logger.warning(
            "%d validation photos are also in the training data, so validation scores will be too good: %s",
            len(shared),
            ", ".join(shared[:5] + ["..."] * (len(shared) > 5)),
        )
    model.encoder.vision.backbone.requires_grad_(not model_args.freeze_vision)
    if train is not None and not model.config.direct_task:
        ratio = data_args.direct_task_ratio
        if ratio is None:
            ratio = 0.0 if model.config.recipe == "paper" else DIRECT_TASK_RATIO
        with args.main_process_first():
            train = add_direct_task(train, ratio, args.seed)

    trainer = MSGeNTrainer(model, args, processing_class=processor, train_dataset=train, eval_dataset=validation)
    if train is not None:
        metrics = trainer.train(resume_from_checkpoint=checkpoint).metrics
        trainer.save_model()
        trainer.save_state()
        trainer.save_metrics("train", metrics)
    if validation is not None:
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)


def _checkpoint_to_resume(args: MSGeNTrainingArguments) -> str | None:
    output = str(args.output_dir)
    last = get_last_checkpoint(output) if os.path.isdir(output) else None
    wanted = str(args.resume_from_checkpoint or "false")
    if wanted.lower() not in ("false", "true", "last"):
        return wanted
    if last is not None and wanted.lower() != "false":
        return last
    if last is not None or os.path.exists(os.path.join(output, "config.json")):
        advice = ", or continue it with --resume_from_checkpoint last" if last else ""
        raise FileExistsError(f"{output} holds another run; choose another --output_dir{advice}")
    return None


def _make_model(
    args: ModelArguments, settings: dict[str, Any], train: Dataset | None
) -> tuple[MSGeNForExplainedVQA, MSGeNProcessor]:
    if args.model_name_or_path is not None:
        if args.from_scratch:
            raise ValueError("--from_scratch and --model_name_or_path exclude each other; add --from_scratch false")
        return load_checkpoint(args.model_name_or_path, **settings)
    if args.from_scratch:
        return from_scratch(train_tokenizer(_texts(train)), **settings)
    return warm_start(args.text_model_name_or_path, args.vision_model_name_or_path, args.resnet_stages, **settings)


def _texts(dataset: Dataset) -> Iterator[str]:
    for record in dataset.select_columns(["question", "answer", "explanation"]):
        yield from (" " + answer for answer in record["answer"])
        for text in [record["question"], *record["explanation"]]:
            yield " " + "".join(piece if isinstance(piece, str) else piece.label for piece in parse_notation(text))
