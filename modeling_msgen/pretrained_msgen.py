"""The base class of MSGeN's models: what Transformers may do with them, and how their weights start."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .configuration_msgen import MSGeNConfig
from .coordinates_msgen import FOURIER_DIM
from .heads_msgen import MSGeNZeroLinear
from .vision_msgen import MSGeNPatchPositions

# Positions are added to normalised patch features; much smaller, and the Pointer could not read them.
POSITION_STD = 0.5


class MSGeNPreTrainedModel(PreTrainedModel):
    config: MSGeNConfig
    main_input_name = "input_ids"
    input_modalities = ["image", "text"]
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # Transformers may skip a module that has no parameters of its own, so every case here has some.
        super()._init_weights(module)
        if isinstance(module, MSGeNPatchPositions):
            if module.fourier is None:
                init.normal_(module.table, std=POSITION_STD)
            else:
                init.zeros_(module.table)
                init.normal_(module.fourier.weight, std=POSITION_STD / FOURIER_DIM**0.5)
        elif isinstance(module, MSGeNZeroLinear):
            init.zeros_(module.weight)
        elif isinstance(bias := getattr(module, "relative_bias", None), nn.Parameter):
            init.zeros_(bias)
