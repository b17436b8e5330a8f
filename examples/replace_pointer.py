"""A Pointer from outside the package, which looks twice before it points.

    python examples/replace_pointer.py examples/recipes/shapes.yaml --output_dir runs/two-looks

To load the result, import this module first.
"""

import sys

import torch
from torch import nn

from modeling_msgen import MSGeNConfig, register_part
from modeling_msgen.heads_msgen import MSGeNPointer, Pointing


@register_part
class TwoLookPointer(MSGeNPointer):
    """What the first look finds shifts the state that the second one asks with."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__(config)
        self.shift = nn.Linear(config.d_model, config.d_model)

    def forward(self, states: torch.Tensor, patches: torch.Tensor) -> Pointing:
        first = super().forward(states, patches)
        return super().forward(states + self.shift(first.features), patches)


if __name__ == "__main__":
    from msgen.training import main

    main([*sys.argv[1:], "--config_overrides", "custom_parts={pointer: TwoLookPointer}"])
