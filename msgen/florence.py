"""New models on the paper's trunk, built from Florence-2: it has the paper's sizes and coordinate bins."""

import json
import os
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer, Florence2ForConditionalGeneration, PreTrainedTokenizerFast

from modeling_msgen import MSGeNForExplainedVQA
from processing_msgen import MSGeNProcessor

from .building import donor_config, hub_ids, on_bart

FLORENCE_DONOR = "florence-community/Florence-2-base"
# The donor has a row for each bin and can already ground, which a prior from untrained attention would spoil.
FLORENCE_DEFAULTS = {"image_size": 768, "use_fourier_features": False, "use_box_prior": False}


@torch.no_grad()
def from_florence(
    name: str | os.PathLike[str] = FLORENCE_DONOR, **settings: Any
) -> tuple[MSGeNForExplainedVQA, MSGeNProcessor]:
    """A model whose word and coordinate logits are those of the Florence-2 `name`, a Hub id or a folder.

    `settings` are `MSGeNConfig` arguments.
    """
    name = os.fspath(name)
    config: Any = donor_config(name, "florence2")
    loaded: Any = Florence2ForConditionalGeneration.from_pretrained(
        name, use_safetensors=True, output_loading_info=True
    )
    stock, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"{name} is not in Transformers' own format; use a converted one, such as {FLORENCE_DONOR}")
    tokenizer = AutoTokenizer.from_pretrained(name)
    fixed = {"vision_config": config.vision_config, "num_bins": 1000, "donors": hub_ids(name)}
    model: Any
    model, processor = on_bart(
        stock.model.language_model, stock.lm_head, _words_only(tokenizer), {**FLORENCE_DEFAULTS, **settings}, fixed
    )
    model.encoder.vision.backbone.load_state_dict(stock.model.vision_tower.state_dict())
    model.encoder.vision.projector.load_state_dict(stock.model.multi_modal_projector.state_dict())
    if not (model.config.use_fourier_features or model.proposer):
        vocabulary = tokenizer.get_vocab()
        if "<loc_999>" not in vocabulary:
            raise ValueError(f"the tokenizer of {name} lacks Florence-2's coordinates, <loc_0> to <loc_999>")
        bins = [vocabulary[f"<loc_{index}>"] for index in range(model.config.num_bins)]
        model.encoder.embed_added.rows.weight[1:] = stock.get_input_embeddings().weight[bins]
        model.coordinate_head.rows.weight.copy_(stock.lm_head.weight[bins])
    return model, processor


def _words_only(tokenizer: Any) -> PreTrainedTokenizerFast:
    """Florence-2 has task tokens on both sides of its coordinates, whereas ours must come last."""
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] < tokenizer.vocab_size]
    special = {name: getattr(tokenizer, name) for name in ("bos_token", "pad_token", "eos_token")}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(saved)), **special)
