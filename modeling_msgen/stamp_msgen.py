"""The stamp: what an adapter was trained on, carried in the adapter's own file.

PEFT puts any adapter on any model of the right shape. But it saves and loads the `modules_to_save`, so with the stamp
among them, every loader that calls `load_state_dict` shows the model what the adapter expects.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Self

import safetensors.torch
import torch
from torch import nn

from .configuration_msgen import FORMAT_VERSION, TRAINING_SETTINGS, MSGeNConfig, check_format

STAMP_KEY = "_extra_state"  # torch's name for a module's state that is no parameter or buffer
SAMPLE_SIZE = 64


@dataclass
class Stamp:
    """
    Attributes:
        donor: The SmolVLM that the model was built from, unless it came from an MSGeN checkpoint.
        factors: The LoRA merged into it since: `<layer>.A` and `<layer>.B`, whose product was added to that weight.
        settings: Its config.
        sample: A few values of each weight that the adapter leaves frozen.
    """

    donor: str | None = None
    factors: dict[str, torch.Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    sample: dict[str, torch.Tensor] = field(default_factory=dict)

    def pack(self) -> torch.Tensor:
        tensors = {
            f"{part}/{name}": value for part in ("factors", "sample") for name, value in vars(self)[part].items()
        }
        text = json.dumps(
            {"format_version": FORMAT_VERSION, "donor": self.donor, "settings": self.settings}, sort_keys=True
        )
        return _as_tensor(safetensors.torch.save({**tensors, "text": _as_tensor(text.encode())}))

    @classmethod
    def unpack(cls, packed: torch.Tensor) -> Self:
        tensors = safetensors.torch.load(packed.cpu().numpy().tobytes())
        fields = json.loads(tensors.pop("text").numpy().tobytes())
        check_format(fields.pop("format_version", 1))
        stamp = cls(**fields)
        for key, value in tensors.items():
            part, _, name = key.partition("/")
            vars(stamp)[part][name] = value
        return stamp

    def fits_weights(self, model: nn.Module) -> bool:
        """To within bf16's rounding. A digest would not do: merging rounds differently on each machine."""
        weights = {name.replace(".base_layer", ""): value for name, value in model.named_parameters()}
        for name, wanted in self.sample.items():
            if name not in weights:
                return False
            if _is_readable(weights[name]):
                found = _sample(weights[name])
                if found.shape != wanted.shape or not found.allclose(wanted, rtol=2**-7, atol=1e-6):
                    return False
        return True

    def other_settings(self, config: MSGeNConfig) -> list[str]:
        """Those that would make the adapter's output mean something else under `config`."""
        names = set(MSGeNConfig.__annotations__) - TRAINING_SETTINGS
        plain = {name: value for name, value in self.settings.items() if isinstance(value, str | int | float)}
        return sorted(name for name in names & set(plain) if getattr(config, name) != plain[name])


class MSGeNStampHolder(nn.Module):
    """Only the copies that PEFT makes have a state, so a full checkpoint has no trace of this module."""

    def __init__(self) -> None:
        super().__init__()
        self.content = Stamp()

    def get_extra_state(self) -> torch.Tensor:
        return self.content.pack()

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.content = Stamp.unpack(state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not prefix.endswith(("stamp.", "original_module.")):
            destination[prefix + STAMP_KEY] = self.get_extra_state()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if isinstance(state := state_dict.get(prefix + STAMP_KEY), torch.Tensor):  # FSDP may put a placeholder there
            self.set_extra_state(state)


def sample_weights(model: nn.Module, skipped: Collection[str]) -> dict[str, torch.Tensor]:
    """Of all but the modules in `skipped`, and what an earlier adapter has added."""
    prefixes = tuple(f"{name}." for name in skipped)
    return {
        name.replace(".base_layer", ""): _sample(value)
        for name, value in model.named_parameters()
        if not name.startswith(prefixes) and ".lora_" not in name and _is_readable(value)
    }


def refuse_other_base(model: Any, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    """A hook that runs before `load_state_dict`."""
    for key in (key for key in state_dict if key.startswith(f"{prefix}stamp.") and torch.is_tensor(state_dict[key])):
        stamp, advice = Stamp.unpack(state_dict[key]), "msgen.load_checkpoint(adapter) finds the right base"
        if not stamp.fits_weights(model):
            raise ValueError(f"the adapter was trained on other weights than this model's; {advice}")
        if (parts := stamp.settings.get("custom_parts")) != model.config.custom_parts and stamp.settings:
            raise ValueError(f"the adapter was trained with custom_parts={parts}, unlike this model")
        # A loader that changes settings on purpose has stamped the model with the adapter's own.
        is_meant = stamp.settings == getattr(model.stamp, "original_module", model.stamp).content.settings
        if not is_meant and (names := stamp.other_settings(model.config)):
            raise ValueError(f"the adapter was trained with another {', '.join(names)} than this model's; {advice}")


def _is_readable(value: torch.Tensor) -> bool:
    """Not sharded, quantised or offloaded."""
    return type(value) is nn.Parameter and value.is_floating_point() and not value.is_meta


def _sample(value: torch.Tensor) -> torch.Tensor:
    return value.detach().flatten()[:: value.numel() // SAMPLE_SIZE + 1].to("cpu", torch.float32, copy=True)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
