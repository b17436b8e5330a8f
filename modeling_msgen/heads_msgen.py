"""The Selector (section 3.4), the Speaker and the Pointer (section 3.5).

They read only reasoning states and a square grid of patch features, so any trunk can sit beneath them.
"""

import math
from typing import NamedTuple

import torch
from torch import nn

from .configuration_msgen import MSGeNConfig
from .coordinates_msgen import cell_centres, log_bump


class MSGeNZeroLinear(nn.Linear):
    """A linear layer that starts at zero."""


class MSGeNSelector(nn.Module):
    """Equations 3 and 4. Returns s′ and π, the Speaker's share: Gumbel-sigmoid in training, otherwise 0 or 1."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        self.temperature = config.gumbel_temperature
        self.projection = nn.Linear(config.d_model, 1, bias=False)

    def forward(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.projection(states).squeeze(-1)
        if not self.training:
            return logits, (logits >= 0).to(logits.dtype)
        # The difference of two Gumbel samples, g′ − g″, is one logistic sample.
        noise = torch.rand_like(logits, dtype=torch.float32).logit(eps=1e-7)
        return logits, torch.sigmoid((logits + noise) / self.temperature).to(logits.dtype)


class MSGeNFeedForward(nn.Module):
    """The two layers of equations 5 and 7. Its input is the reasoning state, followed by any context."""

    def __init__(self, config: MSGeNConfig, input_dim: int) -> None:
        super().__init__()
        self.residual = config.residual_heads
        self.fc1 = nn.Linear(input_dim, int(config.head_dim_multiplier * config.d_model))
        self.fc2 = (MSGeNZeroLinear if self.residual else nn.Linear)(self.fc1.out_features, config.d_model)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        features = self.fc2(self.fc1(inputs).relu())
        return inputs[..., : features.shape[-1]] + features if self.residual else features


class MSGeNSpeaker(MSGeNFeedForward):
    """Equation 5."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__(config, config.d_model)


class MSGeNBoxPrior(nn.Module):
    """A bump over the bins, at an edge of the box that has the same mean and spread as the Pointer's attention.

    Boxes are then roughly right as soon as the attention is. The Pointer's features choose the edge, move it and set
    the bump's width.
    """

    SHARPENING = 2.0  # stray attention far from the object would inflate the spread
    WIDTH = 0.3  # of the spread, before learning
    READOUT_SCALE = 0.1  # wide features would otherwise move the exponents too fast

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        self.num_bins = config.num_bins
        self.readout = MSGeNZeroLinear(config.d_model, 6)  # which of x1, y1, x2, y2; reach; width

    def forward(self, features: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(..., d) and (..., patches) -> the bump, (..., bins), and the logits of the edge, (..., 4); in fp32."""
        grid_size = math.isqrt(scores.shape[-1])
        attention = (self.SHARPENING * scores.float()).softmax(-1).unflatten(-1, (grid_size, grid_size))
        marginals = torch.stack([attention.sum(-2), attention.sum(-1)], dim=-2)  # (..., x and y, cells)
        centres = cell_centres(grid_size, scores.device)
        mean = (marginals * centres).sum(-1)
        # A patch has a spread of its own, that of a uniform distribution over its side.
        spread = ((marginals * (centres - mean[..., None]) ** 2).sum(-1) + 1 / (12 * grid_size**2)).sqrt()

        edge_logits, factors = self.readout(features).float().split([4, 2], dim=-1)
        reach, width = (3 * torch.tanh(self.READOUT_SCALE * factors)).exp().chunk(2, dim=-1)
        half_side = math.sqrt(3) * spread * reach
        edges = torch.cat([mean - half_side, mean + half_side], dim=-1).clamp(0, 1)
        choice = edge_logits.softmax(-1)
        edge = (choice * edges).sum(-1, keepdim=True)
        scale = self.WIDTH * width * (choice * torch.cat([spread, spread], dim=-1)).sum(-1, keepdim=True)
        bump = log_bump(cell_centres(self.num_bins, scores.device), edge, scale)
        return bump.log_softmax(-1) + math.log(self.num_bins), edge_logits


class Pointing(NamedTuple):
    features: torch.Tensor  # f_p, (batch, length, d)
    scores: torch.Tensor  # the attention before its softmax, (batch, length, patches)
    prior: torch.Tensor  # added to the coordinate logits, (batch, length, bins or 1)
    edge_logits: torch.Tensor | None  # which of x1, y1, x2, y2 the prior is for, (batch, length, 4)


class MSGeNPointer(nn.Module):
    """Equations 6 and 7."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        width = config.patch_width
        self.scale = width**-0.5 if config.scale_pointer_attention else 1.0
        self.query = nn.Identity() if config.vlm_config is None else nn.Linear(config.d_model, width, bias=False)
        self.feed_forward = MSGeNFeedForward(config, config.d_model + width)
        self.box_prior = MSGeNBoxPrior(config) if config.use_box_prior else None

    def forward(self, states: torch.Tensor, patches: torch.Tensor) -> Pointing:
        # As in cross-attention, the beams of one example read one copy of its patches.
        scores = (self.scale * self.query(states)).reshape(len(patches), -1, patches.shape[-1]) @ patches.mT
        attended = (scores.softmax(-1) @ patches).view(*states.shape[:-1], -1)
        scores = scores.view(*states.shape[:-1], -1)
        features = self.feed_forward(torch.cat([states, attended], dim=-1))
        if self.box_prior is None:
            return Pointing(features, scores, torch.zeros_like(scores[..., :1]), None)
        return Pointing(features, scores, *self.box_prior(features, scores))
