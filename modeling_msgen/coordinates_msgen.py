"""The vocabulary's added rows, the label marker and the coordinate bins, on the way in and on the way out.

They are kept apart from the word tables, so that an adapter can train and save them alone.
"""

import math

import torch
from torch import nn

from .configuration_msgen import MSGeNConfig

NUM_FREQUENCIES = 16
NUM_OCTAVES = 5
FOURIER_DIM = 2 * NUM_FREQUENCIES


def cell_centres(count: int, device: torch.device) -> torch.Tensor:
    """The centres of `count` equal cells of [0, 1]: bins, or the rows and columns of a patch grid."""
    return (torch.arange(count, device=device) + 0.5) / count


def fourier_features(positions: torch.Tensor) -> torch.Tensor:
    """(...) in [0, 1] -> (..., FOURIER_DIM). The slowest wave spans half a period, so no two positions are alike."""
    frequencies = math.pi * 2 ** torch.linspace(0, NUM_OCTAVES, NUM_FREQUENCIES, device=positions.device)
    angles = positions[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def log_bump(positions: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Student's t with three degrees of freedom, unnormalised: its tails forgive a glance at the wrong object."""
    return -2 * torch.log1p(((positions - centre) / scale) ** 2 / 3)


def box_table(config: MSGeNConfig, ids: torch.Tensor) -> torch.Tensor:
    """The boxes in `ids` as bins, (rows, boxes, 4), filled up with zeros. The last is never complete."""
    is_coordinate = ids >= config.coordinate_token_id
    counts = is_coordinate.sum(1, keepdim=True)
    filled = torch.arange(int(counts.max()) // 4 * 4 + 4, device=ids.device) < counts
    bins = ids.new_zeros(filled.shape).masked_scatter(filled, ids[is_coordinate] - config.coordinate_token_id)
    return bins.unflatten(1, (-1, 4))


def covered_cells(bins: torch.Tensor, num_bins: int, grid_size: int) -> torch.Tensor:
    """The share of each cell that a box covers: (..., 4) -> (..., cells), row by row."""
    low, high = bins[..., :2, None] * grid_size / num_bins, (bins[..., 2:, None] + 1) * grid_size / num_bins
    cells = torch.arange(grid_size, device=bins.device)
    across, down = (torch.minimum(high, cells + 1) - torch.maximum(low, cells)).clamp(min=0).unbind(-2)
    return (down[..., :, None] * across[..., None, :]).flatten(-2)


def box_shares(bins: torch.Tensor, num_bins: int, grid_size: int) -> torch.Tensor:
    """The share of a box that lies in each cell."""
    covered = covered_cells(bins, num_bins, grid_size)
    return covered / covered.sum(-1, keepdim=True)


def smooth_bins(logits: torch.Tensor, share: float) -> torch.Tensor:
    """Blur logits, (..., bins), with exp(−distance / width), keeping their total mass.

    Many boxes end at the photo's border, so its bin is the likeliest single one whenever the model is unsure, and
    search would stretch boxes to it. The width is `share` of the mean absolute deviation: a sure bin stays sharp.
    """
    bins = torch.arange(logits.shape[-1], device=logits.device)
    probabilities = logits.softmax(-1)
    mean = (probabilities * bins).sum(-1, keepdim=True)
    width = share * (probabilities * (bins - mean).abs()).sum(-1, keepdim=True)
    ramp = bins / width.clamp(min=0.1)
    # The kernel factorises on either side of a bin, so two running sums do the convolution.
    up_to = (logits + ramp).logcumsumexp(-1) - ramp
    beyond = nn.functional.pad((logits - ramp).flip(-1).logcumsumexp(-1).flip(-1)[..., 1:], (0, 1), value=-torch.inf)
    return torch.logaddexp(up_to, beyond + ramp).log_softmax(-1) + logits.logsumexp(-1, keepdim=True)


class MSGeNAddedEmbedding(nn.Module):
    """Embeds the marker (index 0) and the bins (1 and up)."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        self.num_bins = config.num_bins
        self.fourier = nn.Linear(FOURIER_DIM, config.d_model, bias=False) if config.use_fourier_features else None
        # With Fourier features, all bins share one row.
        self.rows = nn.Embedding(2 if config.use_fourier_features else 1 + config.num_bins, config.d_model)

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        if self.fourier is None:
            return self.rows(indices)
        rows = self.rows(indices.clamp(max=1))
        features = fourier_features((indices - 0.5) / self.num_bins) * (indices > 0)[..., None]
        return rows + self.fourier(features.to(rows.dtype) / math.sqrt(NUM_FREQUENCIES))


class MSGeNCoordinateHead(nn.Module):
    """The bins' columns of W_o and b_o in equation 8."""

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        self.num_bins = config.num_bins
        # Proposals give the whole shape of the logits, which leaves only their level to learn here.
        proposed = config.use_box_proposals and config.use_pointer
        use_fourier = config.use_fourier_features and not proposed
        self.fourier = nn.Linear(config.d_model, FOURIER_DIM, bias=False) if use_fourier else None
        self.rows = nn.Linear(config.d_model, 1 if use_fourier or proposed else config.num_bins)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        logits = self.rows(features)
        if self.fourier is None:
            return logits.expand(*logits.shape[:-1], self.num_bins)
        waves = fourier_features(cell_centres(self.num_bins, features.device)) / math.sqrt(NUM_FREQUENCIES)
        amplitudes = self.fourier(features).float()
        # Neighbouring bins differ by less than half precision can tell.
        with torch.autocast(features.device.type, enabled=False):
            return logits.float() + amplitudes @ waves.T
