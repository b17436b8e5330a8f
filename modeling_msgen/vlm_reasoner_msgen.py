"""The vision-language trunk's Reasoner: a donor's language model, reading the encoder's output as its prefix."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, LlamaModel
from transformers.modeling_outputs import BaseModelOutputWithCrossAttentions

from .configuration_msgen import MSGeNConfig
from .pretrained_msgen import MSGeNPreTrainedModel
from .reasoner_msgen import MSGeNMemory

# Transformers renamed the cache between 5.17 and 5.27.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


class _PrefixTree:
    """Merges what consecutive rows begin with, such as the photo of several questions or the prompt of several beams.

    Attributes:
        is_first: The tokens that are neither padding nor shared with the row above, (rows, length).
        nodes: The number, among those, that stands for each token, (rows, length).
    """

    def __init__(self, embeds: torch.Tensor, mask: torch.Tensor) -> None:
        same = (embeds[1:] == embeds[:-1]).all(-1) & (mask[1:] == mask[:-1])
        self.mask = mask
        self.is_first = mask & ~nn.functional.pad(same.cummin(1).values, (0, 0, 1, 0))
        numbers = self.is_first.flatten().cumsum(0).view_as(mask) - 1
        self.nodes = (numbers * self.is_first).cummax(0).values

    def ancestry(self) -> torch.Tensor:
        """(nodes, nodes): each attends to the earlier nodes of the row that it first stands in."""
        rows = self.is_first.nonzero()[:, 0]
        members = self.mask.new_zeros(len(self.mask), len(rows))
        members[self.mask.nonzero()[:, 0], self.nodes[self.mask]] = True
        return members[rows].tril()


class MSGeNVLMReasoner(MSGeNPreTrainedModel):
    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__(config)
        self.model = LlamaModel(config.vlm_config.text_config)
        del self.model.embed_tokens  # the encoder holds the table
        self.post_init()

    def forward(
        self,
        inputs_embeds: torch.Tensor,
        memory: MSGeNMemory,
        attention_mask: torch.Tensor | None = None,
        self_attention_cache: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithCrossAttentions:
        cache, (rows, length, _) = self_attention_cache, inputs_embeds.shape
        if cache is not None and cache.is_compileable:
            raise ValueError("the vision-language trunk needs a dynamic cache")
        prefix, prefix_mask = memory.encoded["last_hidden_state"], memory.encoded["attention_mask"]
        beams, seen = rows // len(prefix), 0 if cache is None else cache.get_seq_length()
        if not seen:
            inputs_embeds = torch.cat([prefix.repeat_interleave(beams, dim=0), inputs_embeds], dim=1)
        if attention_mask is None:
            attention_mask = prefix_mask.new_ones(rows, seen + inputs_embeds.shape[1] - prefix.shape[1])
        mask = torch.cat([prefix_mask.repeat_interleave(beams, dim=0), attention_mask.bool()], dim=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, seen:]  # padding lies between the question and the output

        if not (seen or kwargs.get("output_attentions") or kwargs.get("output_hidden_states")):
            tree = _PrefixTree(inputs_embeds, mask)
            if self._cost(1, int(tree.is_first.sum())) < self._cost(*mask.shape):
                states = self._run_tree(tree, inputs_embeds, positions, cache)[:, -length:]
                return BaseModelOutputWithCrossAttentions(last_hidden_state=states)
        output = self.run(inputs_embeds, mask, positions, cache, **kwargs)
        return BaseModelOutputWithCrossAttentions(
            last_hidden_state=output.last_hidden_state[:, -length:],
            hidden_states=output.hidden_states and tuple(states[:, -length:] for states in output.hidden_states),
            attentions=output.attentions and tuple(weights[:, :, -length:] for weights in output.attentions),
        )

    def run(self, embeds: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Any, **kwargs: Any) -> Any:
        """The language model alone."""
        kwargs[CACHE_ARGUMENT] = cache
        return self.model(inputs_embeds=embeds, attention_mask=mask, position_ids=positions, use_cache=False, **kwargs)

    def _run_tree(self, tree: _PrefixTree, embeds: torch.Tensor, positions: torch.Tensor, cache: Any) -> Any:
        """Run each distinct token once, all in one sequence, and hand every row its states, keys and values."""
        shared: Any = None if cache is None else DynamicCache(config=self.model.config)
        bias = torch.where(tree.ancestry(), 0.0, -torch.inf).to(embeds.dtype)[None, None]
        output = self.run(embeds[tree.is_first][None], bias, positions[tree.is_first][None], shared)
        for index, layer in enumerate([] if cache is None else shared.layers):
            cache.update(*(part[0, :, tree.nodes].transpose(0, 1) for part in (layer.keys, layer.values)), index)
        return nn.functional.embedding(tree.nodes, output.last_hidden_state[0])

    def _cost(self, rows: int, length: int) -> int:
        """Attention equals a layer's other arithmetic at a length of about five times its width."""
        return rows * length * (length + 5 * self.config.d_model)
