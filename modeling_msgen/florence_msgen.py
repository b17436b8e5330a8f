"""Florence-2's vision tower, in place of the ResNet on the paper's trunk."""

from typing import Any

import torch
from torch import nn
from transformers.models.florence2.modeling_florence2 import Florence2MultiModalProjector, Florence2VisionBackbone

from .configuration_msgen import MSGeNConfig
from .vision_msgen import MSGeNPatchPositions, check_image_size


class MSGeNFlorenceVision(nn.Module):
    """Returns a pooled token followed by the patches' tokens, and V′: those patches with positions of our own."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        settings: Any = config  # the projector reads only `vision_config`
        self.config = config
        self.backbone = Florence2VisionBackbone(config.vision_config)
        self.projector = Florence2MultiModalProjector(settings)
        self.positions = MSGeNPatchPositions(config, config.grid_size) if config.use_pointer else None

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        check_image_size(self.config, pixel_values)
        tokens = self.projector(self.backbone(pixel_values.to(self.backbone.dtype), return_dict=True).last_hidden_state)
        return tokens, None if self.positions is None else self.positions(tokens[:, 1:].mT)
