"""The post-norm Transformer parts of the Multimodal Encoder and the Reasoner. Weights are named as in BART."""

from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bart.modeling_bart import eager_attention_forward

from .configuration_msgen import MSGeNConfig

type KeyValues = tuple[torch.Tensor, torch.Tensor]

# On a CPU, fusion layers take longer examples one at a time: a batch of their scores would be far beyond any cache.
MIN_ROW_BY_ROW_LENGTH = 256


def padding_bias(attention_mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """(batch, length) of ones and zeros -> (batch, 1, 1, length), to add to attention scores."""
    return torch.where(attention_mask.bool(), 0.0, -torch.inf).to(dtype)[:, None, None]


class _BiasedAttention(torch.autograd.Function):
    """On a CPU, SDPA keeps every score for the backward pass if the bias is learned. This computes them again."""

    @staticmethod
    def forward(ctx: Any, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor) -> Any:
        output = nn.functional.scaled_dot_product_attention(queries, keys, values, bias.detach().to(queries.dtype))
        ctx.save_for_backward(queries, keys, values, bias, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The batch is one example. A head at a time, so that its scores stay in the cache."""
        saved, scale = ctx.saved_tensors, gradient.shape[-1] ** -0.5
        results = [torch.empty_like(part) for part in saved[:4]]
        for head in range(gradient.shape[1]):
            queries, keys, values, bias, output, given = (x[0, head].float() for x in (*saved, gradient))
            weights = torch.addmm(bias, queries, keys.T, alpha=scale).softmax(-1)
            scores = (given @ values.T).sub_((given * output).sum(-1, keepdim=True)).mul_(weights)
            parts = (scale * (scores @ keys), scale * (scores.T @ queries), weights.T @ given, scores)
            for result, part in zip(results, parts, strict=True):
                result[0, head] = part
        return tuple(results)


class MSGeNAttention(nn.Module):
    """Multi-head attention. A layer's self- and cross-attention differ only in where `forward` gets its keys."""

    def __init__(self, config: MSGeNConfig, num_heads: int, layer_idx: int, is_causal: bool = False) -> None:
        super().__init__()
        self.config = config
        self.num_heads = num_heads
        self.layer_idx = layer_idx
        self.is_causal = is_causal
        self.q_proj = nn.Linear(config.d_model, config.d_model)
        self.k_proj = nn.Linear(config.d_model, config.d_model)
        self.v_proj = nn.Linear(config.d_model, config.d_model)
        self.out_proj = nn.Linear(config.d_model, config.d_model)

    def key_values(self, states: torch.Tensor) -> KeyValues:
        return self._split_heads(self.k_proj(states)), self._split_heads(self.v_proj(states))

    def goes_row_by_row(self, states: torch.Tensor) -> bool:
        is_plain = self.config._attn_implementation == "sdpa" and not (self.training and self.config.attention_dropout)
        return is_plain and states.is_cpu and states.shape[1] >= MIN_ROW_BY_ROW_LENGTH

    def forward(
        self,
        states: torch.Tensor,
        mask: torch.Tensor | None,
        key_values: KeyValues | None = None,
        cache: Cache | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        keys, values = key_values or self.key_values(states)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        # The beams of one example become extra queries, so they all read one copy of its keys and values.
        batch, (rows, length, width) = keys.shape[0], states.shape
        queries = self._split_heads(self.q_proj(states).view(batch, -1, width))
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        dropout = self.config.attention_dropout if self.training else 0.0
        if mask is not None and mask.requires_grad and self.goes_row_by_row(states):
            output, weights = _BiasedAttention.apply(queries, keys, values, mask).transpose(1, 2), None
        else:
            output, weights = attend(self, queries, keys, values, mask, dropout=dropout, scaling=keys.shape[-1] ** -0.5)
        if weights is not None:  # (batch, heads, beams * length, keys) -> (rows, heads, length, keys)
            weights = weights.unflatten(2, (-1, length)).transpose(1, 2).flatten(0, 1)
        return self.out_proj(output.reshape(rows, length, width)), weights

    def _split_heads(self, states: torch.Tensor) -> torch.Tensor:
        return states.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


class MSGeNLayer(GradientCheckpointingLayer):
    """What fusion and Reasoner layers have in common: self-attention and a feed-forward network."""

    def __init__(self, config: MSGeNConfig, num_heads: int, ffn_dim: int, layer_idx: int, is_causal: bool) -> None:
        super().__init__()
        self.self_attn = MSGeNAttention(config, num_heads, layer_idx, is_causal)
        self.self_attn_layer_norm = nn.LayerNorm(config.d_model)
        self.fc1 = nn.Linear(config.d_model, ffn_dim)
        self.activation = ACT2FN[config.activation_function]
        self.fc2 = nn.Linear(ffn_dim, config.d_model)
        self.final_layer_norm = nn.LayerNorm(config.d_model)
        self.dropout = nn.Dropout(config.dropout)

    def self_attend(self, states: torch.Tensor, mask: torch.Tensor | None, cache: Cache | None = None) -> torch.Tensor:
        return self.self_attn_layer_norm(states + self.dropout(self.self_attn(states, mask, cache=cache)[0]))

    def feed_forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.final_layer_norm(states + self.dropout(self.fc2(self.activation(self.fc1(states)))))


class MSGeNPositions(nn.Embedding):
    """Learned absolute positions of text."""

    def forward(self, length: int, start: int | torch.Tensor = 0) -> torch.Tensor:  # type: ignore[override]
        if length > (room := self.num_embeddings - (start if isinstance(start, int) else 0)):
            raise ValueError(f"the text has {length} tokens, but the model reads at most {room}")
        return super().forward(torch.arange(length, device=self.weight.device) + start)
