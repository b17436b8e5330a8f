"""The Multimodal Encoder (section 3.2): patches and question tokens, fused by self-attention."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils.output_capturing import capture_outputs

from .configuration_msgen import MSGeNConfig
from .coordinates_msgen import MSGeNAddedEmbedding
from .florence_msgen import MSGeNFlorenceVision
from .layers_msgen import MSGeNAttention, MSGeNLayer, MSGeNPositions, padding_bias
from .pretrained_msgen import MSGeNPreTrainedModel
from .proposals_msgen import asked_patches
from .vision_msgen import MSGeNVision


@dataclass
class MSGeNEncoderOutput(BaseModelOutput):
    """
    Attributes:
        last_hidden_state: X′, (batch, image tokens + question tokens, d).
        attention_mask: Which of those are not padding.
        patch_features: What the Pointer reads: V′ from before fusion, (batch, patches, width).
        asked: For box proposals, the patches under the boxes in the question, (batch, patches).
    """

    attention_mask: torch.Tensor | None = None
    patch_features: torch.Tensor | None = None
    asked: torch.Tensor | None = None


class Sight(NamedTuple):
    """What the encoder takes from each row's photo, whatever the question."""

    tokens: torch.Tensor
    patches: torch.Tensor | None  # V′


class MSGeNFusionLayer(MSGeNLayer):
    """Self-attention with a learned bias for each head and each offset between two patches (equation 1)."""

    def __init__(self, config: MSGeNConfig, layer_idx: int, grid_size: int) -> None:
        super().__init__(config, config.encoder_attention_heads, config.encoder_ffn_dim, layer_idx, is_causal=False)
        self.grid_size = grid_size
        self.relative_bias = nn.Parameter(torch.empty(config.encoder_attention_heads, (2 * grid_size - 1) ** 2))

    def forward(self, states: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        bias = self.position_bias(states.shape[1])
        if not self.self_attn.goes_row_by_row(states):
            return self.feed_forward(self.self_attend(states, bias if padding is None else bias + padding))
        rows = []
        for index, row in enumerate(states):
            # Padding is left out instead of masked. Words have no bias, so it does not matter which of them go.
            kept = torch.arange(len(row)) if padding is None else padding[index].flatten().isfinite().nonzero()[:, 0]
            words = row[None] if len(kept) == len(row) else row[None, kept]
            fused = self.feed_forward(self.self_attend(words, bias[..., : len(kept), : len(kept)]))[0]
            rows.append(
                fused if len(kept) == len(row) else torch.zeros_like(row, dtype=fused.dtype).index_copy(0, kept, fused)
            )
        return torch.stack(rows)

    def position_bias(self, length: int) -> torch.Tensor:
        """(1, heads, length, length), written in one pass, since it is many times the size of the states."""
        side, places = self.grid_size, torch.arange(self.grid_size, device=self.relative_bias.device)
        # The table is by (row_i - row_j, column_i - column_j). For each column_i, lay it out by (-rows, column_j).
        table = self.relative_bias.view(-1, 2 * side - 1, 2 * side - 1).flip(1)
        strips = table[:, :, places[:, None] - places + side - 1].transpose(1, 2).flatten(2)
        strips = nn.functional.pad(strips, (0, length - side**2))
        # Each row_i then reads one window of that.
        windows = [strips[..., start : start + length] for start in range((side - 1) * side, -1, -side)]
        bias = torch.cat([*windows, strips.new_zeros(len(strips), length - side**2, length)], dim=1)
        bias[..., side**2 :] = 0
        return bias[None]


class MSGeNBaseEncoder(MSGeNPreTrainedModel):
    """What the encoders of both trunks have in common."""

    def __init__(self, config: MSGeNConfig, vision: nn.Module) -> None:
        super().__init__(config)
        self.vision: Any = vision
        self.embed_tokens = nn.Embedding(config.marker_token_id, config.d_model, config.pad_token_id)
        self.embed_added = MSGeNAddedEmbedding(config)

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        """Embed words, markers and coordinates. Questions and the Reasoner's inputs share these rows."""
        added = ids - self.config.marker_token_id
        words = self.embed_tokens(ids.masked_fill(added >= 0, self.config.pad_token_id))
        return torch.where(added[..., None] >= 0, self.embed_added(added.clamp(min=0)).to(words.dtype), words)

    def see(self, images: torch.Tensor, *args: Any) -> Sight:
        """Run the vision module, once for consecutive rows with the same photo."""
        is_new = [True, *(not a.equal(b) for a, b in zip(images[1:], images[:-1], strict=True))]
        if all(is_new) or images.requires_grad:  # a saliency map needs each row's own gradient
            return Sight(*self.vision(images, *args))
        photos = torch.tensor(is_new, device=images.device).cumsum(0) - 1
        tokens, patches = self.vision(images[is_new], *args)
        return Sight(tokens[photos], None if patches is None else patches[photos])

    def check_inputs(self, input_ids: torch.Tensor | None, images: torch.Tensor | None) -> torch.Tensor:
        if input_ids is None or images is None or len(input_ids) != len(images):
            raise ValueError("the model needs input_ids and pixel_values, with one image for each question")
        return images

    def output(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, states: Any, patches: torch.Tensor | None
    ) -> MSGeNEncoderOutput:
        """Any positions that `states` has beyond `input_ids` come first, and are never padding."""
        mask = input_ids != self.config.pad_token_id if attention_mask is None else attention_mask.bool()
        mask = nn.functional.pad(mask, (states.shape[1] - mask.shape[1], 0), value=True)
        asked = asked_patches(self.config, input_ids) if self.config.use_box_proposals else None
        return MSGeNEncoderOutput(last_hidden_state=states, attention_mask=mask, patch_features=patches, asked=asked)


class MSGeNEncoder(MSGeNBaseEncoder):
    _can_record_outputs = {"hidden_states": MSGeNFusionLayer, "attentions": MSGeNAttention}

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__(config, MSGeNFlorenceVision(config) if config.is_florence else MSGeNVision(config))
        self.embed_positions = MSGeNPositions(config.max_position_embeddings, config.d_model)
        self.layernorm_embedding = nn.LayerNorm(config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        grid_size = config.image_size // config.patch_sizes[-1]
        self.layers = nn.ModuleList(
            MSGeNFusionLayer(config, index, grid_size) for index in range(config.encoder_layers)
        )
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: torch.Tensor,
        pixel_values: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        sight: Sight | None = None,
        **kwargs: Any,
    ) -> MSGeNEncoderOutput:
        """`sight`, from `self.see`, may stand in for `pixel_values`."""
        image, patch_features = sight or self.see(self.check_inputs(input_ids, pixel_values))
        start = 0
        if self.config.is_florence:  # its pooled token moves behind the patches, where the relative bias ends
            start = image.shape[1]
            image = (image + self.embed_positions(start)).roll(-1, 1)
        text = self.embed(input_ids) + self.embed_positions(input_ids.shape[1], start)
        states = self.dropout(self.layernorm_embedding(torch.cat([image, text], dim=1)))

        output = self.output(input_ids, attention_mask, states, patch_features)
        # Without padding, one bias serves the whole batch.
        padding = None if output["attention_mask"].all() else padding_bias(output["attention_mask"], states.dtype)
        for layer in self.layers:
            states = layer(states, padding)
        output.last_hidden_state = states
        return output
