"""The vision-language trunk's encoder: a donor's vision tower and connector, and the embedded prompt."""

import math
from typing import Any

import torch
from torch import nn
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer
from transformers.utils import can_return_tuple

from .configuration_msgen import MSGeNConfig
from .coordinates_msgen import box_shares
from .encoder_msgen import MSGeNBaseEncoder, MSGeNEncoderOutput, Sight
from .proposals_msgen import MSGeNConvolutions
from .vision_msgen import MSGeNPatchPositions, check_image_size


class MSGeNNeck(nn.Module):
    """Joins the tiles' patches into one grid, V′: (photos, tiles, patches, tower width) -> (photos, patches, width)."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        self.tiles = config.tiles_per_side
        self.dropout = nn.Dropout1d(config.dropout)  # of whole channels: neighbouring patches are too alike
        self.projection = nn.Linear(config.vlm_config.vision_config.hidden_size, config.patch_width)
        self.convolutions = MSGeNConvolutions(config.patch_width, (1, 2))
        # Without a table of positions, the same weights serve any number of tiles.
        self.positions = MSGeNPatchPositions(config, config.grid_size, use_table=not config.use_fourier_features)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        side = math.isqrt(features.shape[2])
        tiles = features[:, : self.tiles**2].reshape(len(features), self.tiles, self.tiles, side, side, -1)
        grid = tiles.transpose(2, 3).flatten(1, 4)
        patches = self.projection(self.dropout(nn.functional.layer_norm(grid, grid.shape[-1:]).mT).mT)
        return self.positions(self.convolutions(patches).mT)


class MSGeNTiledVision(nn.Module):
    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = Idefics3VisionTransformer(config.vlm_config.vision_config)
        self.connector = Idefics3Connector(config.vlm_config)
        self.neck = MSGeNNeck(config) if config.use_pointer else None

    def extract(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """The tower's output, (photos, tiles, patches, width). Several tiles are followed by the whole photo."""
        check_image_size(self.config, pixel_values)
        size = self.config.vlm_config.vision_config.image_size
        tiles = pixel_values.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(1, 2)
        if tiles.shape[1] > 1:
            whole = nn.functional.interpolate(pixel_values.float(), size, mode="bicubic", antialias=True)
            tiles = torch.cat([tiles, whole[:, None]], dim=1)
        # One photo at a time is no slower, and bounds the memory that a batch takes.
        return torch.stack([self.backbone(photo.to(self.backbone.dtype)).last_hidden_state for photo in tiles])

    def forward(self, images: torch.Tensor, is_extracted: bool = False) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The tokens that the language model reads, (photos, tiles, tokens, d), and V′."""
        features = (images if is_extracted else self.extract(images)).to(self.backbone.dtype)
        tokens = self.connector(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        return tokens, None if self.neck is None else self.neck(features)


class MSGeNVLMEncoder(MSGeNBaseEncoder):
    """Its output is the language model's prefix: the prompt, with the photo in place of the image tokens."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__(config, MSGeNTiledVision(config))
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor,
        pixel_values: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        vision_features: torch.Tensor | None = None,
        sight: Sight | None = None,
        **kwargs: Any,
    ) -> MSGeNEncoderOutput:
        """`vision_features`, from `self.vision.extract`, or `sight`, from `self.see`, may replace `pixel_values`."""
        images = pixel_values if vision_features is None else vision_features
        tokens, patches = sight or self.see(self.check_inputs(input_ids, images), vision_features is not None)

        is_image = input_ids == self.config.vlm_config.image_token_id
        if (is_image.sum(1) != (count := tokens.shape[1] * tokens.shape[2])).any():
            raise ValueError(f"each prompt needs {count} image tokens; make input_ids with the model's processor")
        states = self.embed(input_ids)
        states = states.masked_scatter(is_image[..., None], tokens.to(states.dtype))
        if (is_coordinate := input_ids >= self.config.coordinate_token_id).any():
            states = states.index_put((is_coordinate,), self._look(input_ids, tokens[:, -1]).to(states.dtype), True)
        return self.output(input_ids, attention_mask, states, patches)

    def _look(self, input_ids: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """For each coordinate in the questions, the mean image token under its box.

        The donor already reads image tokens, whereas relating numbers to places would take far more data.
        """
        bins = input_ids - self.config.coordinate_token_id
        rows = (bins >= 0).nonzero()[::4, 0]
        shares = box_shares(bins[bins >= 0].view(-1, 4), self.config.num_bins, math.isqrt(tokens.shape[1]))
        return (shares[:, None].to(tokens.dtype) @ tokens[rows])[:, 0].repeat_interleave(4, dim=0)
