"""Opening a saved model together with its processor."""

import os
from pathlib import Path
from typing import Any

import torch

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA
from processing_msgen import MSGeNProcessor

from .building import PROCESSOR_SETTINGS, check_settings
from .smolvlm import make_processor

ADAPTER_FILE = "adapter_config.json"
DEFAULT, DEFAULT_FOLDER = "default", Path(__file__).with_name("default")

# Settings that trained weights do not depend on, or that further training can adapt them to.
ADJUSTABLE = {
    *("order", "use_box_labels", "direct_task", "freeze_batch_norm", "dropout", "attention_dropout"),
    "coordinate_smoothing",
    *("gumbel_temperature", "label_smoothing", "word_loss_weight", "coordinate_loss_weight", "attention_loss_weight"),
}


def load_checkpoint(
    name: str | os.PathLike[str], dtype: Any = None, revision: str = "main", merge: bool = True, **settings: Any
) -> tuple[Any, MSGeNProcessor]:
    """Load "default", a folder or a Hub id with the installed code. `settings` change config and processor alike.

    An adapter's folder gives an ordinary model, or with `merge=False` a `PeftModel` that can train on.
    """
    check_settings(settings)
    name = _locate(name)
    if not os.path.isdir(name) and (name.count("/") != 1 or name.startswith((".", "/"))):
        raise FileNotFoundError(f"{name} is neither a folder nor a Hub id such as org/name")
    saved, _ = MSGeNConfig.get_config_dict(name, revision=revision)
    if saved.get("model_type") != MSGeNConfig.model_type:
        raise ValueError(f"{name} is not an MSGeN checkpoint: its config.json is missing or of another model")
    config, wanted = MSGeNConfig(**saved), MSGeNConfig(**{**saved, **settings})
    is_tiled = config.vlm_config is not None
    adjustable = ADJUSTABLE | ({"image_size"} if is_tiled and config.use_fourier_features else set())
    if fixed := [key for key in settings if key not in adjustable and getattr(wanted, key) != getattr(config, key)]:
        raise ValueError(f"the weights of {name} fix {', '.join(fixed)}; a new model is needed to change them")
    if os.path.isfile(os.path.join(name, ADAPTER_FILE)):
        from .adapters import cast_parameters, load_adapter  # only adapters wait for PEFT

        model, processor = load_adapter(name, wanted, merge)
        if dtype not in (None, "auto"):
            cast_parameters(model.parameters(), getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return model, processor
    model = MSGeNForExplainedVQA.from_pretrained(
        name, config=wanted, dtype=dtype, revision=revision, use_safetensors=True
    )
    shared = {key: getattr(wanted, key) for key in PROCESSOR_SETTINGS}
    processor = MSGeNProcessor.from_pretrained(name, revision=revision, trust_remote_code=False, **shared)
    if wanted.image_size != config.image_size:
        processor = make_processor(wanted, processor.tokenizer)
    return model, processor


def is_adapter(name: str) -> bool:
    return os.path.isfile(os.path.join(_locate(name), ADAPTER_FILE))


def _locate(name: str | os.PathLike[str]) -> str:
    """Only the bare word names the default, so "./default" and a `Path` are still folders."""
    return os.fspath(DEFAULT_FOLDER if name == DEFAULT else name)
