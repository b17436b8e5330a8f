"""The trained part of a model on the vision-language trunk: a PEFT adapter beside an `MSGeNConfig`.

With the donor that the config names, that is the whole model.
"""

import os
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA
from processing_msgen import MSGeNProcessor

from .smolvlm import fingerprint, make_model, make_processor, open_donor

NEW_MODULES = ("selector", "speaker", "pointer", "proposer", "marker_head", "coordinate_head", "embed_added", "neck")


def add_adapter(model: MSGeNForExplainedVQA, rank: int) -> PeftModel:
    """LoRA on the language model, and every module that the donor lacks in full."""
    present = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=r"decoder\..*\.(q|k|v|o|down)_proj",
        modules_to_save=[name for name in NEW_MODULES if name in present],
    )
    adapted: Any = get_peft_model(model, config)
    return adapted


def load_adapter(folder: str | os.PathLike[str], config: MSGeNConfig, merge: bool) -> tuple[Any, MSGeNProcessor]:
    """An ordinary model if `merge`, and otherwise a `PeftModel` that can train on."""
    _, tokenizer, weights = open_donor(str(config.donor))
    if fingerprint(weights) != config.donor_fingerprint:
        raise ValueError(f"{config.donor} does not hold the weights that the adapter in {folder} was trained on")
    config.use_cache = True  # Trainer turns it off, and an adapter has no generation config to say otherwise
    model = PeftModel.from_pretrained(make_model(config, weights), Path(folder), is_trainable=not merge)
    return model.merge_and_unload().requires_grad_() if merge else model, make_processor(config, tokenizer)


def cast_parameters(parameters: Any, dtype: torch.dtype) -> None:
    """`Module.to` would also round the rotary frequencies, which are buffers."""
    for value in parameters:
        value.data = value.data.to(dtype)
