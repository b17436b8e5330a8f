"""New models on the vision-language trunk, built from a SmolVLM checkpoint."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub import constants, file_download
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Config, PreTrainedTokenizerBase
from transformers.image_utils import IMAGENET_STANDARD_MEAN, IMAGENET_STANDARD_STD

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA
from modeling_msgen.coordinates_msgen import NUM_FREQUENCIES
from processing_msgen import MSGeNImageProcessor, MSGeNProcessor

from .building import (
    PROCESSOR_SETTINGS,
    check_settings,
    donor_config,
    hub_ids,
    lasting_name,
    refuse_clashes,
    start_heads_as_identity,
)

VLM_DONOR = "HuggingFaceTB/SmolVLM-500M-Instruct"
# Idefics3 and SmolVLM2 are one network under two names.
MODEL_TYPES = ("idefics3", "smolvlm")
RENAMES = {
    r"^model\.vision_model\.": "encoder.vision.backbone.",
    r"^model\.connector\.": "encoder.vision.connector.",
    r"^model\.text_model\.embed_tokens\.": "encoder.embed_tokens.",
    r"^model\.text_model\.": "decoder.model.",
}
# Narrow heads keep the trained part small. Smoothing would pull a tuned language model away from what it knows.
TRUNK_DEFAULTS = {"head_dim_multiplier": 0.25, "label_smoothing": 0.0, "coordinate_loss_weight": 0.2}


def from_smolvlm(
    name: str | os.PathLike[str] = VLM_DONOR, **settings: Any
) -> tuple[MSGeNForExplainedVQA, MSGeNProcessor]:
    """A model whose word logits are those of the SmolVLM `name`, a Hub id or a folder, and its processor.

    `settings` are `MSGeNConfig` arguments. `image_size` is one tile by default, and may be a multiple of it.
    """
    check_settings(settings)
    donor, tokenizer, weights = open_donor(name)
    shape = ("num_attention_heads", "hidden_size", "intermediate_size", "num_hidden_layers")
    wanted = {
        "vision_config": (*shape, "image_size", "patch_size", "hidden_act", "layer_norm_eps"),
        "text_config": (*shape, "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "rope_parameters"),
    }
    parts = {part: {key: getattr(getattr(donor, part), key) for key in keys} for part, keys in wanted.items()}
    parts["text_config"] |= {
        "model_type": "llama",
        "vocab_size": len(tokenizer),
        "max_position_embeddings": donor.text_config.max_position_embeddings,
    }
    ids = {"image_token_id": donor.image_token_id, "pad_token_id": tokenizer.pad_token_id}
    fixed = {
        "vlm_config": Idefics3Config(**parts, **ids, scale_factor=donor.scale_factor),  # type: ignore[arg-type]
        "donors": hub_ids(name),
        "tie_word_embeddings": False,
    }
    defaults = {} if settings.get("recipe") == "paper" else TRUNK_DEFAULTS
    settings = {**defaults, "image_size": donor.vision_config.image_size, **settings}
    draft = MSGeNConfig(**{**settings, **fixed})
    processor = make_processor(draft, tokenizer)
    fixed |= processor.config_settings()
    sizes = ("d_model", "decoder_layers", "decoder_attention_heads", "decoder_ffn_dim", "max_position_embeddings")
    refuse_clashes(
        settings, {**fixed, "vision_config": None, **{key: getattr(draft, key) for key in sizes}}, "the donor"
    )
    model = make_model(MSGeNConfig(**{**settings, **fixed}), weights, name)
    start_heads_as_identity(model)
    _start_coordinates_as_words(model, tokenizer)
    return model, processor


@torch.no_grad()
def _start_coordinates_as_words(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """Low bins start as "left" and "top", high ones as "right" and "bottom", so the model can soon read its boxes."""
    if (added := model.encoder.embed_added).fourier is not None:
        low, high = (
            model.encoder.embed_tokens.weight[tokenizer.encode(words, add_special_tokens=False)].mean(0)
            for words in (" left top", " right bottom")
        )
        added.rows.weight[1] = (low + high) / 2
        added.fourier.weight[:, NUM_FREQUENCIES] = NUM_FREQUENCIES**0.5 * (low - high)  # the slowest cosine


def open_donor(name: str | os.PathLike[str]) -> tuple[Any, PreTrainedTokenizerBase, dict[str, torch.Tensor]]:
    """The donor's config, its tokenizer, and its weights under our names."""
    name = os.fspath(name)
    try:
        config = donor_config(name, *MODEL_TYPES)
        tokenizer = AutoTokenizer.from_pretrained(name, eos_token="<end_of_utterance>")
        stock = AutoModelForImageTextToText.from_pretrained(name, use_safetensors=True)
    except OSError as error:
        if os.path.isdir(name) or name.count("/") != 1 or name.startswith((".", "/")):
            raise
        folder = file_download.repo_folder_name(repo_id=name, repo_type="model")
        raise OSError(
            f"cannot get {name} from the Hugging Face Hub or its cache. On a machine with a network, run "
            f"`hf download {name} --exclude 'onnx/*' --cache-dir donor`, "
            f"then copy the folder donor/{folder} into {constants.HF_HUB_CACHE}"
        ) from error
    weights = {}
    for key, value in stock.state_dict().items():
        for old, new in RENAMES.items():
            key = re.sub(old, new, key)
        is_table = key in ("lm_head.weight", "encoder.embed_tokens.weight")
        weights[key] = value[: len(tokenizer)] if is_table else value  # tables may be padded past the vocabulary
    return config, tokenizer, weights


def make_processor(config: MSGeNConfig, tokenizer: PreTrainedTokenizerBase) -> MSGeNProcessor:
    image_processor = MSGeNImageProcessor(
        size={"height": config.image_size, "width": config.image_size},
        resample=Image.Resampling.LANCZOS,
        image_mean=IMAGENET_STANDARD_MEAN,
        image_std=IMAGENET_STANDARD_STD,
    )
    return MSGeNProcessor(
        image_processor,
        tokenizer,
        tile_size=config.image_size // config.tiles_per_side,
        image_seq_len=(config.grid_size // config.tiles_per_side // config.vlm_config.scale_factor) ** 2,
        **{name: getattr(config, name) for name in PROCESSOR_SETTINGS},
    )


def make_model(
    config: MSGeNConfig, weights: dict[str, torch.Tensor], donor: str | os.PathLike[str]
) -> MSGeNForExplainedVQA:
    """The donor's weights in fp32, and new ones for the rest."""
    with _errors_only():  # or every new weight is reported as missing
        loaded: Any = MSGeNForExplainedVQA.from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
        )
    model, report = loaded
    if report["unexpected_keys"]:
        raise ValueError(f"{donor} has weights that SmolVLM has not: {sorted(report['unexpected_keys'])[:3]}")
    model.name_or_path = ""  # PEFT would take a name for that of a saved MSGeN, and compare vocabularies with it
    model.stamp.content.donor = lasting_name(donor)
    return model


@contextmanager
def _errors_only() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
