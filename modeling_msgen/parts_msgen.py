"""Replacing the Selector, the Speaker or the Pointer. A checkpoint names the class but never imports it."""

from typing import Any

from torch import nn

from .configuration_msgen import MSGeNConfig
from .heads_msgen import MSGeNPointer, MSGeNSelector, MSGeNSpeaker

STOCK_PARTS = {"selector": MSGeNSelector, "speaker": MSGeNSpeaker, "pointer": MSGeNPointer}
_REGISTERED: dict[str, Any] = {}


def register_part[Part: type[nn.Module]](part: Part) -> Part:
    """A class decorator that lets `config.custom_parts` name the class. It is built from the config alone."""
    _REGISTERED[part.__name__] = part
    return part


def make_part(config: MSGeNConfig, place: str) -> Any:
    if (name := (config.custom_parts or {}).get(place)) is None:
        return STOCK_PARTS[place](config)
    if name not in _REGISTERED:
        raise ValueError(
            f"this model's {place} is a {name}, which is not part of MSGeN; "
            "first import the module that defines it, with @modeling_msgen.register_part on the class"
        )
    return _REGISTERED[name](config)


def record_parts(model: Any) -> None:
    """Write the parts that are in place into the config, since one may have been assigned."""
    found = {}
    for place, stock in STOCK_PARTS.items():
        part = getattr(model, place)
        for wrapped in ("original_module", "_orig_mod"):  # by PEFT and by torch.compile
            part = getattr(part, wrapped, part)
        if part is not None and type(part) is not stock:
            found[place] = type(part).__name__
    model.config.custom_parts = found or None
