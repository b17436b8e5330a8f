"""Feature extraction from the image (section 3.2.1): the patch features V′, with their positions."""

from typing import Self

import torch
from torch import nn
from transformers import ResNetBackbone

from .configuration_msgen import MSGeNConfig
from .coordinates_msgen import FOURIER_DIM, cell_centres, fourier_features


def check_image_size(config: MSGeNConfig, pixel_values: torch.Tensor) -> None:
    size = config.image_size
    if pixel_values.shape[-2:] != (size, size):
        raise ValueError(f"the model reads {size} x {size} images, not {tuple(pixel_values.shape[-2:])}")


class MSGeNResNet(ResNetBackbone):
    # It has no attention, but must accept whichever implementation the whole model is given.
    _supports_sdpa = True


class MSGeNPatchPositions(nn.Module):
    """Normalises a feature map, flattens it row by row and adds each patch's absolute position."""

    def __init__(self, config: MSGeNConfig, grid_size: int, use_table: bool = True) -> None:
        super().__init__()
        self.grid_size, width = grid_size, config.patch_width
        self.layer_norm = nn.LayerNorm(width)
        self.table = nn.Parameter(torch.empty(grid_size**2 if use_table else 1, width))
        self.fourier = nn.Linear(2 * FOURIER_DIM, width, bias=False) if config.use_fourier_features else None

    def forward(self, feature_map: torch.Tensor) -> torch.Tensor:
        positions: torch.Tensor = self.table
        if self.fourier is not None:
            centres = cell_centres(self.grid_size, feature_map.device)
            features = fourier_features(torch.cartesian_prod(centres, centres)).flatten(1)
            positions = positions + self.fourier(features.to(positions.dtype))
        return self.layer_norm(feature_map.flatten(2).transpose(1, 2)) + positions


class MSGeNVision(nn.Module):
    """Returns the tokens that the fusion layers read and the square grid of patches that the Pointer reads.

    With one ResNet stage, as in the paper, both are V′.
    """

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = MSGeNResNet(config.vision_config)
        used = slice(None) if config.use_pointer else slice(-1, None)
        self.projections = nn.ModuleList(nn.Linear(width, config.d_model) for width in self.backbone.channels[used])
        grid_sizes = [config.image_size // patch_size for patch_size in config.patch_sizes[used]]
        self.positions = MSGeNPatchPositions(config, grid_sizes[-1])
        self.fine_positions = MSGeNPatchPositions(config, grid_sizes[0]) if len(grid_sizes) > 1 else None
        self.train()  # a new module is in training mode without this call

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.backbone.modules():
            # Statistics that drifted under frozen weights would be missing from a saved adapter.
            if isinstance(module, nn.BatchNorm2d) and (
                self.config.freeze_batch_norm or not module.weight.requires_grad
            ):
                module.eval()
        return self

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        check_image_size(self.config, pixel_values)
        pixel_values = pixel_values.to(self.positions.table.dtype, memory_format=torch.channels_last)
        stages = self.backbone(pixel_values, return_dict=True).feature_maps[-len(self.projections) :]
        *finer, merged = (
            projection(stage.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for projection, stage in zip(self.projections, stages, strict=True)
        )
        tokens = self.positions(merged)
        if self.fine_positions is None:
            return tokens, tokens
        for feature_map in reversed(finer):
            merged = feature_map + nn.functional.interpolate(merged, feature_map.shape[-2:], mode="bilinear")
        return tokens, self.fine_positions(merged)
