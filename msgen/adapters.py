"""PEFT adapters for both trunks: their set-up, and merging them so that a further one can rebuild the result."""

import dataclasses
import functools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners import lora
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from modeling_msgen import MSGeNConfig
from modeling_msgen.hub_msgen import publish
from modeling_msgen.parts_msgen import record_parts
from modeling_msgen.stamp_msgen import STAMP_KEY, Stamp, sample_weights

from .building import hub_ids

LORA_RANK, LORA_LEARNING_RATE = 16, 3e-4
PAPER_TARGETS = r"(en|de)coder\.layers\..*\.(q_proj|k_proj|v_proj|out_proj|fc1|fc2)"
VLM_TARGETS = r"decoder\..*\.(q|k|v|o|down)_proj"
BOX_MODULES = ("encoder.vision.neck", "proposer")
# What no donor provides.
NEW_MODULES = (
    *BOX_MODULES,
    *(f"encoder.vision.projections.{stage}" for stage in range(4)),
    *("encoder.vision.positions", "encoder.vision.fine_positions", "encoder.embed_added"),
    *("selector", "speaker", "pointer", "marker_head", "coordinate_head"),
)
STAMP_NAME = f"base_model.model.stamp.{STAMP_KEY}"


def lora_config(model: Any, r: int = LORA_RANK, **options: Any) -> LoraConfig:
    """For `get_peft_model(model, ...)`: LoRA on the Transformer, and the heads and coordinate rows in full.

    This also stamps `model`, so that the adapter will know its base. Train it at a learning rate of about 3e-4.
    `options` are `LoraConfig` arguments; `modules_to_save` adds to ours.
    """
    record_parts(model)
    present = dict(model.named_modules())
    whole = [*(name for name in NEW_MODULES if name in present), *(options.pop("modules_to_save", None) or [])]
    holder = getattr(model.stamp, "original_module", model.stamp)
    skipped = [name for name in present if name.endswith(tuple(whole))]  # as PEFT matches them
    holder.content = dataclasses.replace(
        holder.content, settings=settings_of(model.config), sample=sample_weights(model, skipped)
    )
    targets = PAPER_TARGETS if model.config.vlm_config is None else VLM_TARGETS
    options = {"lora_alpha": 2 * r, "target_modules": targets, **options}
    return LoraConfig(task_type="SEQ_2_SEQ_LM", r=r, modules_to_save=[*whole, "stamp"], **options)


def add_adapter(model: Any, r: int = LORA_RANK, **options: Any) -> PeftModel:
    """`get_peft_model` with `lora_config`. The result's `push_to_hub` is `push_adapter`."""
    return with_safe_push(get_peft_model(model, lora_config(model, r, **options)))


def with_safe_push(model: Any) -> Any:
    model.push_to_hub = functools.partial(push_adapter, model)
    return model


def settings_of(config: MSGeNConfig) -> dict[str, Any]:
    return json.loads(config.to_json_string())


def read_stamp(folder: str | os.PathLike[str]) -> Stamp:
    """An empty one, if the adapter was not made with `lora_config`."""
    with safe_open(Path(folder) / SAFETENSORS_WEIGHTS_NAME, "pt") as file:
        return Stamp.unpack(file.get_tensor(STAMP_NAME)) if STAMP_NAME in file.keys() else Stamp()  # noqa: SIM118


@torch.no_grad()
def add_factors(model: Any, factors: dict[str, torch.Tensor]) -> None:
    weights = dict(model.named_parameters())
    for layer in {name.rpartition(".")[0] for name in factors}:
        down, up = factors[f"{layer}.A"], factors[f"{layer}.B"]
        # Another base may lack the layer, which the stamp's check then reports.
        if (weight := weights.get(f"{layer}.weight")) is not None and weight.shape == (len(up), down.shape[1]):
            weight += up @ down


def merge_adapter(adapted: Any) -> Any:
    """An ordinary model, whose stamp keeps the LoRA for any adapter that is trained on it later."""
    base, name = adapted.get_base_model(), adapted.active_adapter
    earlier, factors = base.stamp.content, dict(base.stamp.content.factors)
    for path, layer in base.named_modules():
        if isinstance(layer, lora.Linear):
            parts = {"A": layer.lora_A[name].weight, "B": layer.scaling[name] * layer.lora_B[name].weight}
            for axis, (part, value) in enumerate(parts.items()):  # ranks add up
                key = f"{path}.{part}"
                factors[key] = torch.cat([*([factors[key]] if key in factors else []), value.detach().cpu()], axis)
    model = adapted.merge_and_unload().requires_grad_()
    model.stamp.content = Stamp(earlier.donor, factors)
    return model


def push_adapter(model: Any, repo_id: str, **options: Any) -> Any:
    """Upload a `PeftModel`'s active adapter, with the options of a model's `push_to_hub`.

    PEFT's own method would make a public repository, and name the base's folder in it.
    """
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, selected_adapters=[name := model.active_adapter])
        return publish_adapter(Path(folder, "" if name == "default" else name), repo_id, model.config, **options)


def publish_adapter(folder: Path, repo_id: str, config: MSGeNConfig, base: str | None = None, **options: Any) -> Any:
    """Take local paths out of a freshly saved adapter, and upload it. `base` names its base on the Hub instead."""
    settings, stamp = PeftConfig.from_pretrained(str(folder)), read_stamp(folder)
    if base is not None and hub_ids(base) != [base]:
        raise ValueError(f"base must be a Hub id, not the folder {base}")
    if stamp.donor is None:
        base = settings.base_model_name_or_path = next(iter(hub_ids(base or settings.base_model_name_or_path)), None)
        settings.save_pretrained(str(folder))
    else:
        base = stamp.donor = next(iter(hub_ids(base or stamp.donor)), None)
        path = folder / SAFETENSORS_WEIGHTS_NAME
        save_file({name: value.clone() for name, value in load_file(path).items()} | {STAMP_NAME: stamp.pack()}, path)
    return publish(folder, repo_id, config, base=base, **options)


def cast_parameters(parameters: Any, dtype: torch.dtype) -> None:
    """`Module.to` would also round the rotary frequencies, which are buffers."""
    for value in parameters:
        value.data = value.data.to(dtype)
