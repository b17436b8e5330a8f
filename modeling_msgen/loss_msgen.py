"""The training objective (section 3.6)."""

import torch
from torch import nn

from .configuration_msgen import MSGeNConfig
from .coordinates_msgen import box_shares
from .heads_msgen import Pointing
from .proposals_msgen import Proposals

IGNORE_INDEX = -100


def msgen_loss(
    config: MSGeNConfig,
    labels: torch.Tensor,
    logits: torch.Tensor,
    selector_logits: torch.Tensor | None,
    pointing: Pointing | None,
    proposals: Proposals | None,
    num_items_in_batch: torch.Tensor | int | None = None,
) -> torch.Tensor:
    """Equation 11, plus the losses that the recipe puts on the Pointer's attention, its prior and the proposals.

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
    if proposals is not None:
        total = total + config.coordinate_loss_weight * proposal_loss(config, proposals, bins.view(-1, 4))
    return total / (counted.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)


def proposal_loss(config: MSGeNConfig, proposals: Proposals, bins: torch.Tensor) -> torch.Tensor:
    """Summed over boxes, (boxes, 4): the mixture's likelihood, that of every patch in the box, and the patches' scores.

    By itself, the mixture would teach only the few patches that it already favours.
    """
    density = proposals.log_density(bins, config.num_bins).sum(-1)
    weights, shares = proposals.scores.log_softmax(-1), box_shares(bins, config.num_bins, config.grid_size)
    return -((weights + density).logsumexp(-1).sum() + (shares * density).sum()) / 2 - (shares * weights).sum()


def _attention_loss(scores: torch.Tensor, bins: torch.Tensor, config: MSGeNConfig) -> torch.Tensor:
    """Cross-entropy from the share of the box in each patch to the Pointer's attention, at all four of its steps."""
    target = box_shares(bins.view(-1, 4), config.num_bins, config.grid_size).repeat_interleave(4, dim=0)
    return -(target * scores.float().log_softmax(-1)).sum()
