"""Box proposals: every patch proposes a box for a label, and the coordinate logits are their mixture.

The mixture is one distribution over whole boxes. So once x1 is written, only the patches that agree with it speak for
the other three edges, and two objects of a kind do not share a box.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import nn

from .configuration_msgen import MSGeNConfig
from .coordinates_msgen import box_table, cell_centres, covered_cells, log_bump
from .heads_msgen import MSGeNZeroLinear

VOTERS = 256  # a large object spreads its weight over hundreds of patches
VOTE_SHARPNESS = 8.0
VOTED_SPREAD = 0.002


class BoxRequests(NamedTuple):
    """The boxes that some steps are writing, each once, and what was known when each began."""

    rows: torch.Tensor  # (boxes,)
    starts: torch.Tensor  # the step that writes x1, (boxes,)
    labels: torch.Tensor  # the mean embedding of the label's tokens, (boxes, d)
    cited: torch.Tensor  # the patches under the row's earlier boxes, (boxes, patches)
    bins: torch.Tensor  # as far as they are written, (boxes, 4)
    step_box: torch.Tensor  # (steps,)
    step_edge: torch.Tensor  # 0 to 3, (steps,)


def find_requests(
    config: MSGeNConfig, ids: torch.Tensor, steps: torch.Tensor, embed: Callable[[torch.Tensor], torch.Tensor]
) -> BoxRequests:
    """`ids` is the output from its start token, and `steps` marks where a coordinate is to follow; (rows, length)."""
    written = (ids >= config.coordinate_token_id).cumsum(1)
    step_rows, positions = steps.nonzero().T
    step_edge = written[steps] % 4
    boxes, step_box = (step_rows * ids.shape[1] + positions - step_edge).unique(return_inverse=True)
    rows, starts = boxes // ids.shape[1], boxes % ids.shape[1]

    table, numbers = box_table(config, ids)[rows], written[rows, starts] // 4
    cited, bins = _covered(config, table, numbers), table[torch.arange(len(rows)), numbers]

    places = torch.arange(ids.shape[1], device=ids.device)
    markers = ((ids == config.marker_token_id) * places).cummax(1).values[rows, starts]
    in_label = (places > markers[:, None]) & (places <= starts[:, None]) & (markers[:, None] > 0)
    words = embed(ids[rows][in_label])
    labels = words.new_zeros(len(rows), config.d_model).index_add(0, in_label.nonzero()[:, 0], words)
    labels = labels / in_label.sum(1, keepdim=True).clamp(min=1)
    return BoxRequests(rows, starts, labels, cited, bins, step_box, step_edge)


def asked_patches(config: MSGeNConfig, input_ids: torch.Tensor) -> torch.Tensor:
    """The patches under the boxes in each question, (rows, patches)."""
    return _covered(config, box_table(config, input_ids), (input_ids >= config.coordinate_token_id).sum(1) // 4)


def _covered(config: MSGeNConfig, table: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The patches under the first `counts` boxes of each row."""
    wanted = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return (covered_cells(table, config.num_bins, config.grid_size) * wanted[..., None]).amax(1)


class Proposals(NamedTuple):
    """In fp32, and in fractions of the photo's sides."""

    scores: torch.Tensor  # (boxes, patches)
    edges: torch.Tensor  # (boxes, patches, 4)
    spreads: torch.Tensor  # (boxes, patches, 4)

    def log_density(self, bins: torch.Tensor, num_bins: int) -> torch.Tensor:
        """Of each patch's proposal at the given edges: (boxes, 4) -> (boxes, patches, 4), up to a constant."""
        return log_bump((bins[:, None] + 0.5) / num_bins, self.edges, self.spreads) - self.spreads.log()

    @torch.no_grad()  # the loss has the same likelihood in closed form, without a term for every bin
    def logits(self, bins: torch.Tensor, num_bins: int, limit: int = 96) -> torch.Tensor:
        """Each edge given those before it in `bins`, from the best `limit` patches: (boxes, 4) -> (boxes, 4, bins)."""
        scores, edges, spreads = self._best(limit)
        # exp(log_bump), in place: its tails are too heavy to underflow. (boxes, 4, patches, bins)
        bumps = cell_centres(num_bins, bins.device) - edges.mT.contiguous()[..., None]
        bumps = bumps.div_(math.sqrt(3) * spreads.mT[..., None]).square_().add_(1).pow_(-2)
        totals = bumps.sum(-1)
        agreement = (bumps.take_along_dim(bins[..., None, None], -1)[..., 0] / totals).log()
        weights = (scores[:, None] + agreement.cumsum(1) - agreement).softmax(-1) / totals
        with torch.autocast(bins.device.type, enabled=False):
            return (num_bins * (weights[:, :, None] @ bumps)[:, :, 0]).log()

    def voted(self) -> Self:
        """For search. Each box is scored by its expected IoU, and moved to the mean of those that overlap it.

        The mixture's own peak is wherever a patch is surest, which is on a small object or on a part of a large one.
        """
        scores, edges, spreads = self._best(VOTERS)
        edges = edges.clamp(0, 1)
        overlaps = _pairwise_iou(edges)
        support = overlaps * scores.softmax(-1)[:, None]  # (boxes, proposals, voters)
        votes, precisions = (support * overlaps).clamp(min=1e-30), spreads**-2
        with torch.autocast(edges.device.type, enabled=False):  # half precision cannot tell neighbouring bins apart
            moved = (votes @ (precisions * edges)) / (votes @ precisions)
        expected = support.sum(-1).clamp(min=1e-30)
        return type(self)(VOTE_SHARPNESS * expected.log(), moved, torch.full_like(spreads, VOTED_SPREAD))

    def _best(self, limit: int) -> Self:
        scores, best = self.scores.topk(min(limit, self.scores.shape[1]))
        return type(self)(scores, *(values.take_along_dim(best[..., None], 1) for values in self[1:]))


def _pairwise_iou(edges: torch.Tensor) -> torch.Tensor:
    """(..., n, 4) -> (..., n, n)"""
    low, high = edges.mT[..., :2, :], edges.mT[..., 2:, :]
    sides = torch.minimum(high[..., None], high[..., None, :]) - torch.maximum(low[..., None], low[..., None, :])
    shared = sides.clamp(min=0).prod(-3)
    areas = shared.diagonal(dim1=-2, dim2=-1)
    return shared / (areas[..., None] + areas[..., None, :] - shared).clamp(min=1e-12)


class MSGeNConvolutions(nn.ModuleList):
    """Residual 3 x 3 convolutions over a square grid, (batch, patches, width)."""

    def __init__(self, width: int, dilations: tuple[int, ...]) -> None:
        super().__init__(nn.Conv2d(width, width, 3, padding=step, dilation=step) for step in dilations)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        side = math.isqrt(patches.shape[1])
        grid = patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)  # channels last, without a copy
        for convolution in self:
            grid = grid + convolution(grid.relu())
        return grid.permute(0, 2, 3, 1).flatten(1, 2)


class MSGeNBoxProposer(nn.Module):
    """Reads the patches in the light of a label and of the Pointer's features, once for each box."""

    WIDTH = 64
    DILATIONS = (1, 2, 4, 8)

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        dim = config.patch_width
        self.from_label = nn.Linear(config.d_model, dim)
        # Zero, so that what was learned from labels alone survives when reasoning states join in.
        self.from_features = MSGeNZeroLinear(config.d_model, dim, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.local = nn.Linear(dim, self.WIDTH)
        self.maps = nn.Linear(4, self.WIDTH)
        self.modulation = nn.Linear(dim, 2 * self.WIDTH)
        self.convolutions = MSGeNConvolutions(self.WIDTH, self.DILATIONS)
        self.readout = MSGeNZeroLinear(self.WIDTH, 9)  # a score, four distances, four spreads

    def forward(
        self,
        patches: torch.Tensor,
        photos: torch.Tensor,
        requests: BoxRequests,
        asked: torch.Tensor,
        features: torch.Tensor | None = None,
    ) -> Proposals:
        """
        Args:
            patches: V′, (photos, patches, width).
            photos: The row of `patches` for each box.
            asked: The patches under the question's own boxes, (boxes, patches).
            features: f_p at each box's first step, (boxes, d). Without them, the label alone decides.
        """
        query = self.from_label(self.dropout(_normalised(requests.labels)))
        if features is not None:
            query = query + self.from_features(self.dropout(_normalised(features))) / math.sqrt(features.shape[-1])
        match = (patches @ query.T)[photos, :, torch.arange(len(query))].float() / math.sqrt(query.shape[-1])
        below_peak = match - match.amax(1, keepdim=True)
        maps = torch.stack([below_peak.exp(), (below_peak / 4).exp(), requests.cited, asked], dim=-1)
        gain, shift = self.modulation(query)[:, None].chunk(2, dim=-1)
        inputs = self.local(patches).index_select(0, photos) + self.maps(4 * maps.to(query.dtype))
        outputs = self.readout(self.convolutions(torch.addcmul(shift, inputs, 1 + gain))).float()

        side = math.isqrt(patches.shape[1])
        centres = cell_centres(side, patches.device)
        centres = torch.cartesian_prod(centres, centres).flip(-1)  # x, y
        # In patches. sinh reaches across the photo, and still lets the edge of a small box pass the patch's centre.
        distances = (outputs[..., 1:5] + 2).clamp(-6, 6).sinh()
        edges = torch.cat([centres - distances[..., :2] / side, centres + distances[..., 2:] / side], dim=-1)
        spreads = (0.5 + 0.25 * distances.detach().abs()) * (2 * torch.tanh(outputs[..., 5:] / 2)).exp() / side
        return Proposals(match + outputs[..., 0], edges, spreads)


def _normalised(vectors: torch.Tensor) -> torch.Tensor:
    return nn.functional.layer_norm(vectors, vectors.shape[-1:])
