"""A second set of modules over the model's own weights, with faster layers in some places."""

import copy
import functools
import itertools
import weakref
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionAttention
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP
from transformers.models.resnet.modeling_resnet import ResNetBottleNeckLayer, ResNetConvLayer, ResNetShortCut

from modeling_msgen.encoder_msgen import MSGeNFusionLayer
from modeling_msgen.heads_msgen import MSGeNSpeaker
from modeling_msgen.layers_msgen import MSGeNAttention

from ..hardware import fastest_dtype
from .int8 import fits_int8, has_int8, to_int8

# What makes boxes is small, and stays exact.
INT8_PARTS = ("encoder.vision.backbone", "encoder.vision.connector", "encoder.layers", "decoder", "speaker", "lm_head")
SAME_INPUT: dict[type, tuple[str, ...]] = {
    LlamaAttention: ("q_proj", "k_proj", "v_proj"),
    LlamaMLP: ("gate_proj", "up_proj"),
    Idefics3VisionAttention: ("q_proj", "k_proj", "v_proj"),
    MSGeNAttention: ("k_proj", "v_proj"),
}


def is_tunable(model: nn.Module) -> bool:
    """Not quantised, sharded, offloaded or spread over devices."""
    places = {(type(value), value.device) for value in model.parameters()}
    return places == {(nn.Parameter, model.device)} and not getattr(model, "hf_device_map", None)


def weights_signature(model: nn.Module) -> list[Any]:
    """It changes when the weights or the active adapters do."""
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    layers: list[Any] = [m for m in model.modules() if isinstance(m, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    # A write through `.data`, as in PEFT's merge, does not count as a new version.
    sample = torch.cat([value.detach().flatten()[:: value.numel() // 8 + 1] for value in tensors])
    return [
        [(value.data_ptr(), 0 if value.is_inference() else value._version) for value in tensors],
        [(list(m.active_adapters), m.disable_adapters, dict(getattr(m, "scaling", {}))) for m in layers],
        sample.float().cpu().numpy().tobytes(),
    ]


@torch.no_grad()
def make_twin(model: Any, lossless: bool) -> Any:
    """`lossless` changes only the order of sums. Otherwise: int8 on an x86 CPU, and elsewhere bf16 where it is fast."""
    twin = _copy_modules(model).eval()
    for layer in twin.modules():
        if isinstance(layer, ResNetConvLayer | ResNetShortCut):
            _fold_batch_norm(layer)
        if isinstance(layer, ResNetConvLayer | ResNetBottleNeckLayer) and isinstance(layer.activation, nn.ReLU):
            layer.activation.inplace = True
        if isinstance(layer, MSGeNFusionLayer):
            _keep_bias(layer)
    if lossless or model.dtype != torch.float32:  # a caller who chose a precision keeps it
        return twin
    if model.device.type == "cpu" and has_int8():
        _quantise(twin)
    elif model.device.type in ("cpu", "cuda"):
        _cast(twin, fastest_dtype(use_cpu=model.device.type == "cpu"))
    return twin


def _copy_modules(module: Any) -> Any:
    twin = copy.copy(module)
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    twin._modules = {name: None if part is None else _copy_modules(part) for name, part in module._modules.items()}
    vars(twin).pop("forward", None)  # Accelerate's autocast wrapper is bound to the original
    return twin


def _fold_batch_norm(layer: Any) -> None:
    if type(layer.convolution) is nn.Conv2d and type(layer.normalization) is nn.BatchNorm2d:
        folded: Any = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.convolution, layer.normalization = folded.to(memory_format=torch.channels_last), nn.Identity()


def _keep_bias(layer: Any) -> None:
    """Words have none, so the bias of a longer input serves a shorter one."""
    build = functools.lru_cache(1)(functools.partial(type(layer).position_bias, weakref.proxy(layer)))
    layer.position_bias = lambda length: build(length - length % -64)[..., :length, :length]


def _quantise(parent: nn.Module, prefix: str = "") -> None:
    """Adapters and parts from outside may read their layers' weights, so they are left alone."""
    children: dict[str, Any] = parent._modules
    names = [name for name in children if f"{prefix}{name}".startswith(INT8_PARTS)]
    for group in [SAME_INPUT.get(type(parent), ()), *((name,) for name in names)]:
        if fits_int8(layers := [children[name] for name in group]):
            children.update(zip(group, to_int8(layers), strict=True))
    for name, child in parent.named_children():
        if not isinstance(child, BaseTunerLayer) and (name != "speaker" or type(child) is MSGeNSpeaker):
            _quantise(child, f"{prefix}{name}.")


def _cast(twin: nn.Module, dtype: torch.dtype) -> None:
    """Parameters only: the buffers hold rotary frequencies."""
    for module in twin.modules():
        for name, value in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(value.to(dtype), requires_grad=False))
