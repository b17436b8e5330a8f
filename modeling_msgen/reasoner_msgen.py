"""The Reasoner (section 3.3): a decoder that turns the output so far into reasoning states."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from transformers import Cache
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithCrossAttentions
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from .configuration_msgen import MSGeNConfig
from .encoder_msgen import MSGeNEncoderOutput
from .layers_msgen import KeyValues, MSGeNAttention, MSGeNLayer, MSGeNPositions, padding_bias
from .pretrained_msgen import MSGeNPreTrainedModel


class StateLookup(Protocol):
    def __call__(self, ids: torch.Tensor, wanted: torch.Tensor, is_growing: bool) -> torch.Tensor:
        """The reasoning states after `ids`, (rows, length, d). Only those that `wanted` marks need be right."""


@dataclass
class MSGeNMemory:
    """What decoding reads, with one row for each example however many beams there are.

    `generate` repeats tensors for each beam and leaves other objects alone, which is why this is one.

    Attributes:
        key_values: Each layer's cross-attention keys and values, filled by the first step. `None` keeps none.
        lookup: Stands in for the Reasoner and its cache, as the tuned path's tree of states does.
    """

    encoded: MSGeNEncoderOutput
    key_values: dict[int, KeyValues] | None = None
    lookup: StateLookup | None = None


class MSGeNReasonerLayer(MSGeNLayer):
    """Equation 2."""

    def __init__(self, config: MSGeNConfig, layer_idx: int) -> None:
        super().__init__(config, config.decoder_attention_heads, config.decoder_ffn_dim, layer_idx, is_causal=True)
        self.layer_idx = layer_idx
        self.encoder_attn = MSGeNAttention(config, config.decoder_attention_heads, layer_idx)
        self.encoder_attn_layer_norm = nn.LayerNorm(config.d_model)

    def forward(
        self,
        states: torch.Tensor,
        causal_mask: torch.Tensor | None,
        fused: torch.Tensor,
        padding: torch.Tensor,
        kept: dict[int, KeyValues] | None,
        cache: Cache | None,
    ) -> torch.Tensor:
        states = self.self_attend(states, causal_mask, cache)
        kept = {} if kept is None else kept
        if self.layer_idx not in kept:
            keys, values = self.encoder_attn.key_values(fused)
            kept[self.layer_idx] = keys.contiguous(), values.contiguous()
        attended, _ = self.encoder_attn(states, padding, kept[self.layer_idx])
        return self.feed_forward(self.encoder_attn_layer_norm(states + self.dropout(attended)))


class MSGeNReasoner(MSGeNPreTrainedModel):
    _can_record_outputs = {
        "hidden_states": MSGeNReasonerLayer,
        "attentions": OutputRecorder(MSGeNAttention, index=1, layer_name="self_attn"),
        "cross_attentions": OutputRecorder(MSGeNAttention, index=1, layer_name="encoder_attn"),
    }

    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__(config)
        self.embed_positions = MSGeNPositions(config.max_position_embeddings, config.d_model)
        self.layernorm_embedding = nn.LayerNorm(config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(MSGeNReasonerLayer(config, index) for index in range(config.decoder_layers))
        self.post_init()

    @capture_outputs
    def forward(
        self,
        inputs_embeds: torch.Tensor,
        memory: MSGeNMemory,
        attention_mask: torch.Tensor | None = None,
        self_attention_cache: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithCrossAttentions:
        cache = self_attention_cache
        positions = self.embed_positions(inputs_embeds.shape[1], 0 if cache is None else cache.get_seq_length())
        states = self.dropout(self.layernorm_embedding(inputs_embeds + positions))
        causal_mask = create_causal_mask(self.config, states, attention_mask, cache)
        padding = padding_bias(memory.encoded["attention_mask"], states.dtype)
        for layer in self.layers:
            states = layer(states, causal_mask, memory.encoded.last_hidden_state, padding, memory.key_values, cache)
        return BaseModelOutputWithCrossAttentions(last_hidden_state=states)
