"""The vision-language trunk's attention: SDPA, except where plain products are twice as fast.

On a CPU, SDPA multiplies bf16 at the speed of fp32.
"""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "msgen_sdpa"
# Of queries. Fewer gain nothing; for more, the scores that the backward pass keeps would outweigh the model.
PLAIN_LENGTHS = range(128, 1025)


def attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """(batch, heads, length, width) -> (batch, length, heads, width). Several query heads may share a key head."""
    is_slow = value.is_cpu and value.dtype == torch.bfloat16 and query.shape[2] in PLAIN_LENGTHS
    is_mask_implied = attention_mask is None and module.is_causal
    if not is_slow and attention_mask is not None and not module.training and query.shape[1] > key.shape[1]:
        # Given a mask, Transformers would copy the keys for each query head. As more queries, the heads read one copy.
        folded = query.reshape(*key.shape[:2], -1, query.shape[-1])
        mask = attention_mask.repeat(1, 1, query.shape[1] // key.shape[1], 1)
        output = nn.functional.scaled_dot_product_attention(folded, key, value, mask, scale=kwargs["scaling"])
        return output.reshape(query.shape).transpose(1, 2), None
    if not is_slow or is_mask_implied or kwargs.get("dropout"):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = torch.where(attention_mask, 0.0, torch.finfo(value.dtype).min)
    bias = None if attention_mask is None else attention_mask.to(value.dtype)
    groups = (query * kwargs["scaling"]).to(value.dtype).unflatten(1, (key.shape[1], -1))
    outputs = []
    # One key head at a time, so that its scores stay in the processor's cache.
    for queries, keys, values in zip(groups.unbind(1), key.to(value.dtype).unbind(1), value.unbind(1), strict=True):
        scores = (queries.flatten(1, 2) @ keys.mT).unflatten(1, queries.shape[1:3])
        weights = (scores if bias is None else scores + bias).softmax(-1)
        outputs.append((weights.flatten(1, 2) @ values).view_as(queries).transpose(1, 2))
    return torch.cat(outputs, dim=2), None


AttentionInterface.register(ATTENTION, attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
