"""The training objective (section 3.6)."""

import math

import torch
from torch import nn

from .configuration_msgen import MSGeNConfig
from .heads_msgen import Pointing

IGNORE_INDEX = -100


def msgen_loss(
    config: MSGeNConfig,
    labels: torch.Tensor,
    logits: torch.Tensor,
    selector_logits: torch.Tensor | None,
    pointing: Pointing | None,
    num_items_in_batch: torch.Tensor | int | None = None,
) -> torch.Tensor:
    """Equation 11, plus the losses on the Pointer's attention and on the box prior's edge if the recipe has them.

    Every term is a sum over tokens with one divisor, the number of target tokens, so accumulated batches add up to
    one large batch.
    """
    counted = labels != IGNORE_INDEX
    is_coordinate = labels >= config.coordinate_token_id
    token_losses = nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten(), reduction="none", label_smoothing=config.label_smoothing
    )
    weights = torch.where(is_coordinate.flatten(), config.coordinate_loss_weight, config.word_loss_weight)
    total = (weights * token_losses).sum()  # equation 9
    if selector_logits is not None:  # equation 10
        is_word = (~is_coordinate[counted]).float()
        total = total + nn.functional.binary_cross_entropy_with_logits(
            selector_logits[counted].float(), is_word, reduction="sum"
        )
    bins = labels[is_coordinate] - config.coordinate_token_id
    if len(bins) % 4:
        raise ValueError("every box in the labels needs four coordinates")
    if pointing is not None and pointing.edge_logits is not None:
        # Left to the coordinate loss, the choice stays blurred for long, and with it the prior.
        edges = torch.arange(len(bins), device=bins.device) % 4
        total = total + nn.functional.cross_entropy(pointing.edge_logits[is_coordinate], edges, reduction="sum")
    if pointing is not None and config.attention_loss_weight:
        total = total + config.attention_loss_weight * _attention_loss(pointing.scores[is_coordinate], bins, config)
    return total / (counted.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)


def _attention_loss(scores: torch.Tensor, bins: torch.Tensor, config: MSGeNConfig) -> torch.Tensor:
    """Cross-entropy from the share of the box in each patch to the Pointer's attention, at all four of its steps."""
    corners = bins.view(-1, 2, 2, 1)  # (boxes, near and far corner, x and y, 1)
    low, high = corners[:, 0] / config.num_bins, (corners[:, 1] + 1) / config.num_bins
    borders = torch.linspace(0, 1, math.isqrt(scores.shape[-1]) + 1, device=scores.device)
    shares = (torch.minimum(high, borders[1:]) - torch.maximum(low, borders[:-1])).clamp(min=0) / (high - low)
    target = (shares[:, 1, :, None] * shares[:, 0, None, :]).flatten(1).repeat_interleave(4, dim=0)
    return -(target * scores.float().log_softmax(-1)).sum()
