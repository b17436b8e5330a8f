"""The model that a run starts from."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from datasets import Dataset

from processing_msgen import MSGeNProcessor, parse_notation

from ..adapters import add_adapter, cast_parameters
from ..building import from_scratch, lasting_name, train_tokenizer, warm_start
from ..checkpoints import DEFAULT, load_checkpoint
from ..florence import from_florence
from ..smolvlm import from_smolvlm
from .arguments import ModelArguments, MSGeNTrainingArguments
from .output import BASE_FOLDER


def make_model(args: ModelArguments, settings: dict[str, Any], train: Dataset | None) -> tuple[Any, MSGeNProcessor]:
    """With `--use_peft`, an adapter trains on, whereas the default is a base like any other."""
    starts = ("model_name_or_path", "vlm_name_or_path", "florence_name_or_path", "from_scratch")
    name, given = args.model_name_or_path, [f"--{start}" for start in starts if getattr(args, start)]
    if args.from_scratch and (len(given) > 1 or args.use_peft):
        other = given[0] if len(given) > 1 else "--use_peft"
        raise ValueError(f"--from_scratch and {other} exclude each other; add --from_scratch false")
    if name is not None:
        return load_checkpoint(
            name, torch.float32, merge=not args.use_peft or name == DEFAULT, base=args.base, **settings
        )
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} exclude each other")
    if args.vlm_name_or_path is not None:
        return from_smolvlm(args.vlm_name_or_path, **settings)
    if args.florence_name_or_path is not None:
        return from_florence(args.florence_name_or_path, **settings)
    if args.from_scratch:
        return from_scratch(train_tokenizer(training_texts(train)), **settings)
    return warm_start(args.text_model_name_or_path, args.vision_model_name_or_path, args.resnet_stages, **settings)


def adapt(model: Any, processor: MSGeNProcessor, rank: int, args: MSGeNTrainingArguments) -> Any:
    """Give the model an adapter, unless it has one."""
    if not hasattr(model, "peft_config"):
        if not (model.name_or_path or model.stamp.content.donor):  # a warm start exists nowhere else
            folder = os.path.join(str(args.output_dir), BASE_FOLDER)
            with args.main_process_first():
                for part in (model, processor) if args.should_save else ():
                    part.save_pretrained(folder)
            model.name_or_path = lasting_name(folder)
        model = add_adapter(model, rank)
    if args.bf16 and not args.uses_fsdp:  # or autocast would convert them in every step. FSDP wants one type
        cast_parameters((value for value in model.parameters() if not value.requires_grad), torch.bfloat16)
    return model


def training_texts(dataset: Dataset) -> Iterator[str]:
    for record in dataset.select_columns(["question", "answer", "explanation"]):
        yield from (" " + answer for answer in record["answer"])
        for text in [record["question"], *record["explanation"]]:
            yield " " + "".join(piece if isinstance(piece, str) else piece.label for piece in parse_notation(text))
