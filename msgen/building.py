"""New models on the paper's trunk: warm-started from BART and a ResNet, or from scratch."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BartForConditionalGeneration,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    ResNetConfig,
    ResNetForImageClassification,
)

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA
from modeling_msgen.heads_msgen import MSGeNFeedForward
from processing_msgen import MSGeNImageProcessor, MSGeNProcessor
from processing_msgen.prompts_msgen import DIRECT_PROMPT
from processing_msgen.template_msgen import PHRASES

TEXT_DONOR = "facebook/bart-base"
VISION_DONOR = "microsoft/resnet-50"
BART_SIZES = (
    *("d_model", "max_position_embeddings", "activation_function"),
    *(f"{stack}_{size}" for stack in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")),
)
PROCESSOR_SETTINGS = ("num_bins", "order", "use_box_labels", "direct_task")


def from_scratch(tokenizer: PreTrainedTokenizerBase, **settings: Any) -> tuple[MSGeNForExplainedVQA, MSGeNProcessor]:
    """A randomly initialised model and its processor. `settings` are `MSGeNConfig` arguments."""
    check_settings(settings)
    if settings.get("vlm_config") is not None:
        raise ValueError("the vision-language trunk starts from a donor: use from_smolvlm()")
    size = settings.get("image_size", MSGeNConfig.image_size)
    processor = MSGeNProcessor(
        MSGeNImageProcessor(size={"height": size, "width": size}),
        tokenizer,
        **{name: settings[name] for name in PROCESSOR_SETTINGS if name in settings},
    )
    fixed = processor.config_settings()
    refuse_clashes(settings, fixed, "the tokenizer")
    config = MSGeNConfig(**{"freeze_batch_norm": False, **settings, **fixed})
    return MSGeNForExplainedVQA(config).eval(), processor  # in eval mode, as from_pretrained() gives it


def warm_start(
    text_model: str = TEXT_DONOR,
    vision_model: str = VISION_DONOR,
    resnet_stages: Sequence[int] = (3,),
    **settings: Any,
) -> tuple[MSGeNForExplainedVQA, MSGeNProcessor]:
    """A model whose fusion layers, Reasoner and word tables are BART's, and whose heads start as the identity.

    Args:
        text_model: The name or folder of a BART checkpoint.
        vision_model: The name or folder of a ResNet checkpoint.
        resnet_stages: The stages whose features are used; later ones are dropped. Stage 3 has 16 px patches.
        settings: `MSGeNConfig` arguments.
    """
    donor_config(text_model, "bart")
    resnet_config, depth = donor_config(vision_model, "resnet"), max(resnet_stages)
    vision_config = ResNetConfig(
        **{
            **{name: getattr(resnet_config, name) for name in ResNetConfig.__annotations__ if name != "layer_types"},
            "depths": list(resnet_config.depths[:depth]),
            "hidden_sizes": list(resnet_config.hidden_sizes[:depth]),
            "out_indices": sorted(resnet_stages),
        }
    )
    fixed = {"vision_config": vision_config, "donors": hub_ids(text_model, vision_model)}
    bart = BartForConditionalGeneration.from_pretrained(text_model)
    model, processor = on_bart(bart.model, bart.lm_head, AutoTokenizer.from_pretrained(text_model), settings, fixed)
    with torch.no_grad():
        model.lm_head.bias.copy_(bart.final_logits_bias[0, : model.config.marker_token_id])
    weights = ResNetForImageClassification.from_pretrained(vision_model).resnet.state_dict()
    backbone = model.encoder.vision.backbone
    backbone.load_state_dict({name: weights[name] for name in backbone.state_dict()})
    return model, processor


@torch.no_grad()
def on_bart(
    bart: Any, lm_head: Any, tokenizer: PreTrainedTokenizerBase, settings: dict[str, Any], fixed: dict[str, Any]
) -> tuple[Any, MSGeNProcessor]:
    """A model with the layers and word tables of a `BartModel`. Its vision module is still random."""
    fixed = {**fixed, **{name: getattr(bart.config, name) for name in BART_SIZES}}
    refuse_clashes(settings, fixed, "the donors")
    if bart.config.scale_embedding:
        raise ValueError("the donor scales its embeddings, which MSGeN does not")
    words = bart.encoder.embed_tokens.weight
    settings = {"freeze_batch_norm": True, **settings, **fixed, "tie_word_embeddings": words.equal(lm_head.weight)}
    model: Any
    model, processor = from_scratch(tokenizer, **settings)
    for ours, theirs in ((model.encoder, bart.encoder), (model.decoder, bart.decoder)):
        ours.layers.load_state_dict({**ours.layers.state_dict(), **theirs.layers.state_dict()})
        ours.layernorm_embedding.load_state_dict(theirs.layernorm_embedding.state_dict())
        ours.embed_positions.weight.copy_(theirs.embed_positions.weight[theirs.embed_positions.offset :])
    model.encoder.embed_tokens.weight.copy_(words[: model.config.marker_token_id])
    model.lm_head.weight.copy_(lm_head.weight[: model.config.marker_token_id])
    start_heads_as_identity(model)
    return model, processor


@torch.no_grad()
def start_heads_as_identity(model: MSGeNForExplainedVQA) -> None:
    """So that a donor's logits survive. Residual heads already do."""
    for module in model.modules():
        if isinstance(module, MSGeNFeedForward) and not module.residual:
            _make_identity(module)


def train_tokenizer(texts: Iterable[str], vocab_size: int = 8000) -> PreTrainedTokenizerBase:
    """A byte-level BPE vocabulary of at most `vocab_size` tokens, for a model that starts from scratch."""
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    bpe = ByteLevelBPETokenizer()
    corpus = (text for group in ([*PHRASES.values(), DIRECT_PROMPT], texts) for text in group)
    bpe.train_from_iterator(corpus, vocab_size, 1, show_progress=False, special_tokens=list(special.values()))
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(bpe.to_str()), **special)


def check_settings(settings: Iterable[str]) -> None:
    """Configs accept any name in silence, so a misspelt setting would be ignored."""
    if unknown := sorted(set(settings) - set(MSGeNConfig.__dataclass_fields__)):
        raise ValueError(f"MSGeNConfig has no setting {', '.join(unknown)}")


def check_pair(config: MSGeNConfig, processor: MSGeNProcessor) -> None:
    """A processor with another template would misread the model's output."""
    if differing := [name for name in PROCESSOR_SETTINGS if getattr(config, name) != getattr(processor, name)]:
        raise ValueError(f"the model and the processor disagree on {', '.join(differing)}")


def refuse_clashes(settings: dict[str, Any], fixed: dict[str, Any], source: str) -> None:
    if clashes := [name for name in fixed if settings.get(name, fixed[name]) != fixed[name]]:
        raise ValueError(f"these settings come from {source} and cannot be chosen: {', '.join(clashes)}")


def donor_config(name: str, *model_types: str) -> PreTrainedConfig:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in model_types:
        raise ValueError(f"expected a {' or '.join(model_types)} checkpoint, but {name} is of type {config.model_type}")
    return config


def lasting_name(name: str | os.PathLike[str]) -> str:
    """A Hub id as it is, and a folder by a path that holds in any working directory."""
    return os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)


def hub_ids(*names: str | os.PathLike[str] | None) -> list[str]:
    """Those of the names that are not folders, and so may be published."""
    return [os.fspath(name) for name in names if name and not os.path.isabs(lasting_name(name))]


def _make_identity(head: MSGeNFeedForward) -> None:
    """relu(s) − relu(−s) = s. Spare units keep their random input weights, so they can still learn."""
    width = head.fc2.out_features
    if head.fc1.out_features < 2 * width:
        raise ValueError("without residual_heads, a warm start needs head_dim_multiplier >= 2")
    signs = torch.cat([torch.eye(width), -torch.eye(width)])
    head.fc1.weight[: 2 * width] = torch.nn.functional.pad(signs, (0, head.fc1.in_features - width))
    head.fc2.weight.copy_(torch.nn.functional.pad(signs.T, (0, head.fc2.in_features - 2 * width)))
