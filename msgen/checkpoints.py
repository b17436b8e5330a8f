"""Opening a saved model or adapter together with its processor."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from transformers.utils import cached_file, find_adapter_config_file

from configuration_msgen import TRAINING_SETTINGS
from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA
from processing_msgen import MSGeNProcessor

from .adapters import add_factors, cast_parameters, merge_adapter, read_stamp, settings_of, with_safe_push
from .building import PROCESSOR_SETTINGS, check_settings, lasting_name
from .smolvlm import make_model, make_processor, open_donor

DEFAULT, DEFAULT_FOLDER = "default", Path(__file__).with_name("default")
# Settings that trained weights do not depend on, or that further training can adapt them to.
ADJUSTABLE = {"order", "use_box_labels", "direct_task", *TRAINING_SETTINGS}

type Name = str | os.PathLike[str]


def load_checkpoint(
    name: Name = DEFAULT,
    dtype: Any = None,
    revision: str = "main",
    merge: bool = True,
    base: Name | None = None,
    **settings: Any,
) -> tuple[Any, MSGeNProcessor]:
    """Load "default", a folder or a Hub id with the installed code. `settings` change config and processor alike.

    An adapter gives an ordinary model, or with `merge=False` a `PeftModel` that can train on. `base` says where its
    base or donor is, if not where it was in training.
    """
    check_settings(settings)
    name = locate(name)
    if (adapter_file := find_adapter_config_file(name, revision=revision)) is None:
        if base is not None:
            raise ValueError(f"{name} is not an adapter, so it takes no base")
        return _load_full(name, dtype, revision, settings)
    cached_file(name, SAFETENSORS_WEIGHTS_NAME, revision=revision)  # beside the other file
    model, processor = _load_adapter(name, os.path.dirname(adapter_file), base, settings)
    model = merge_adapter(model) if merge else with_safe_push(model)
    if dtype not in (None, "auto"):
        cast_parameters(model.parameters(), getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    return model, processor


def locate(name: Name) -> str:
    """Only the bare word names the default, so "./default" and a `Path` are still folders."""
    name = os.fspath(DEFAULT_FOLDER if name == DEFAULT else name)
    if not os.path.isdir(name) and (name.count("/") != 1 or name.startswith((".", "/"))):
        raise FileNotFoundError(f"{name} is neither a folder nor a Hub id such as org/name")
    return name


def _load_full(name: str, dtype: Any, revision: str, settings: dict[str, Any]) -> tuple[Any, MSGeNProcessor]:
    saved, _ = MSGeNConfig.get_config_dict(name, revision=revision)
    if saved.get("model_type") != MSGeNConfig.model_type:
        raise ValueError(f"{name} is not an MSGeN checkpoint: its config.json is missing or of another model")
    config = _adjusted(name, saved, settings)
    model = MSGeNForExplainedVQA.from_pretrained(
        lasting_name(name), config=config, dtype=dtype, revision=revision, use_safetensors=True
    )
    shared = {key: getattr(config, key) for key in PROCESSOR_SETTINGS}
    processor = MSGeNProcessor.from_pretrained(name, revision=revision, trust_remote_code=False, **shared)
    if config.image_size != processor.image_processor.size["height"]:
        processor = make_processor(config, processor.tokenizer)
    return model, processor


def _load_adapter(name: str, folder: str, given: Name | None, settings: dict[str, Any]) -> tuple[Any, MSGeNProcessor]:
    stamp, lora = read_stamp(folder), PeftConfig.from_pretrained(folder)
    if (base := given or lora.base_model_name_or_path or stamp.donor) is None:
        raise ValueError(f"the adapter {name} does not say where its base is; pass its place as base")
    if os.path.isabs(base) and not os.path.isdir(base):
        raise FileNotFoundError(f"the base of the adapter {name} is not in {base}; pass its place as base")
    config = _adjusted(name, stamp.settings, settings) if stamp.settings else None
    if config is not None and config.vlm_config is not None and not (lora.base_model_name_or_path or _is_ours(given)):
        _, tokenizer, weights = open_donor(base)
        model, processor = make_model(config, weights, base), make_processor(config, tokenizer)
    else:
        if config is not None:
            settings = {key: getattr(config, key) for key in _adjustable(config)}
        revision = lora.revision if lora.revision and given is None else "main"
        model, processor = load_checkpoint(base, torch.float32, revision, **settings)
    if not stamp.fits_weights(model):
        add_factors(model, stamp.factors)
        if not stamp.fits_weights(model):
            raise ValueError(f"{base} does not hold the weights that the adapter {name} was trained on")
        model.stamp.content.factors = stamp.factors
    model.stamp.content.settings = stamp.settings
    lora.base_model_name_or_path = model.name_or_path or None
    adapted = PeftModel.from_pretrained(model, folder, is_trainable=True, config=lora, torch_device="cpu")
    if stamp.settings:  # for the next save: the base may have moved, and the settings changed
        found = model.stamp.original_module.content
        model.stamp.modules_to_save["default"].content = dataclasses.replace(
            stamp, donor=found.donor, factors=found.factors, settings=settings_of(model.config)
        )
    return adapted.eval(), processor


def _is_ours(name: Name | None) -> bool:
    """As opposed to a donor."""
    if name is None:
        return False
    is_adapter = find_adapter_config_file(name := locate(name)) is not None
    return is_adapter or MSGeNConfig.get_config_dict(name)[0].get("model_type") == MSGeNConfig.model_type


def _adjustable(config: MSGeNConfig) -> set[str]:
    return ADJUSTABLE | ({"image_size"} if config.vlm_config is not None and config.use_fourier_features else set())


def _adjusted(name: str, saved: dict[str, Any], settings: dict[str, Any]) -> MSGeNConfig:
    config, wanted = MSGeNConfig(**saved), MSGeNConfig(**{**saved, **settings})
    if config.vision_config is not None:  # a model that has been loaded once writes its precision there
        wanted.vision_config.dtype = config.vision_config.dtype
    changed = [key for key in settings if getattr(wanted, key) != getattr(config, key)]
    if fixed := [key for key in changed if key not in _adjustable(config)]:
        raise ValueError(f"the weights of {name} fix {', '.join(fixed)}; a new model is needed to change them")
    return wanted


def fingerprint(weights: Mapping[str, torch.Tensor]) -> str:
    """A digest of a sample of every tensor."""
    digest = hashlib.sha256()
    for _, value in sorted(weights.items()):
        sample = value.detach().flatten()[:: max(1, value.numel() // 257)]
        digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
