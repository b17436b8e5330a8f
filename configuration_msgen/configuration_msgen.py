"""MSGeNConfig: the network's sizes, the paper's variants and the training recipe."""

import math
from typing import Any

from huggingface_hub.dataclasses import strict, validated_field
from transformers import Florence2VisionConfig, Idefics3Config, PreTrainedConfig, ResNetConfig

# What the default recipe adds to the paper: (on the paper's trunk, on the vision-language trunk, in the paper).
ADDITIONS: dict[str, tuple[Any, Any, Any]] = {
    "attention_loss_weight": (1.0, 0.1, 0.0),
    "use_fourier_features": (True, True, False),
    "scale_pointer_attention": (True, True, False),
    "use_box_prior": (True, False, False),
    "use_box_proposals": (False, True, False),
    "residual_heads": (True, True, False),
    "coordinate_smoothing": (0.3, 0.0, 0.0),
}

# An adapter fits its base whatever these are.
TRAINING_SETTINGS = {
    *("freeze_batch_norm", "dropout", "attention_dropout", "gumbel_temperature", "label_smoothing", "use_cache"),
    *("word_loss_weight", "coordinate_loss_weight", "attention_loss_weight", "coordinate_smoothing", "box_voting"),
    "knows_direct_task",
}

FORMAT_VERSION = 1  # of checkpoints and adapters; a file that names none is of the first
MAX_TILES_PER_SIDE = 6  # SmolVLM has tokens for no more rows and columns

# The template in BART's vocabulary. `MSGeNProcessor.config_settings()` gives it for any tokenizer.
BART_TEMPLATE = {
    "explanation_opening": [10105],
    "answer_separator": [4, 31652, 35],
    "answer_opening": [33683, 35],
    "explanation_separator": [4, 3047],
    "direct_prompt": [2, 33683, 7478, 2],
}


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this model was saved in format {version}, but the installed code reads formats up to {FORMAT_VERSION}; "
            "upgrade msgen-vqa"
        )


@strict
class MSGeNConfig(PreTrainedConfig):
    """With no arguments: the paper's sizes at 384 px, order beta, and the default recipe.

    Args:
        vision_config: The ResNet. The fusion layers read the last of its `out_features`; if it names earlier stages
            too, the Pointer gets a finer grid that sums them all. Defaults to three stages of ResNet-50.
            Or Florence-2's vision tower.
        vlm_config: SmolVLM's config. It selects the vision-language trunk, which has no ResNet or fusion layers and
            takes `d_model` and the decoder's sizes from it.
        donors: The Hub ids of the models that this one was built from, for its card.
        neck_dim: The width of V′ on the vision-language trunk.
        image_size: The side of the square input, in pixels. On the vision-language trunk, a whole number of tiles.
        freeze_batch_norm: Keep the ResNet's batch statistics fixed. Turn it off to train a ResNet from scratch.
        vocab_size: All ids: the words, then the label marker, then the `num_bins` coordinates.
        head_dim_multiplier: The hidden width of the Speaker and the Pointer, as a multiple of `d_model`.
        order: `"beta"` explains and then answers; `"alpha"` answers first.
        use_box_labels: `False` is the paper's "w/o cls": boxes have no labels.
        use_pointer: `False` is the paper's "w/o π": no Selector or Pointer, and the Speaker writes coordinates.
        direct_task: `True` answers without explaining, whatever the prompt.
        knows_direct_task: Whether training included that task. The evidence test and closed answers rely on it.
        custom_parts: Registered classes in place of stock parts, as in `{"pointer": "MyPointer"}`.
        gumbel_temperature: τ of equation 4.
        word_loss_weight, coordinate_loss_weight: The weights w of equation 9.
        recipe: `"paper"` is the paper's equations and loss alone. `"default"` chooses the seven settings below to suit
            the trunk. Each can be set by itself.
        attention_loss_weight: The weight of a loss that draws the Pointer's attention to the box.
        use_fourier_features: Build coordinate rows and patch positions from sinusoids, so near values are alike.
        scale_pointer_attention: Divide the scores of equation 6 by √d.
        use_box_prior: Centre the coordinate logits on the extent of the Pointer's attention.
        use_box_proposals: Or take them from a mixture of boxes, one proposed by each patch.
        residual_heads: The Speaker and the Pointer add to the reasoning state, starting from zero.
        coordinate_smoothing: In generation, blur each coordinate's distribution by this share of its own spread.
        box_voting: In generation, box proposals vote for the box with the best expected IoU.
        template_token_ids, special_token_ids, blank_token_ids: What generation needs to know about the tokenizer.
    """

    model_type = "msgen"
    sub_configs = {"vision_config": ResNetConfig, "vlm_config": Idefics3Config}
    attribute_map = {
        "hidden_size": "d_model",
        "num_hidden_layers": "decoder_layers",
        "num_attention_heads": "decoder_attention_heads",
    }
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    format_version: int = validated_field(check_format, default=FORMAT_VERSION)  # first, before any other can fail
    vision_config: Any = None
    vlm_config: Any = None
    donors: list[str] | None = None
    neck_dim: int = 192
    image_size: int = 384
    freeze_batch_norm: bool = True

    vocab_size: int = 51266
    num_bins: int = 1000
    d_model: int = 768
    encoder_layers: int = 6
    encoder_attention_heads: int = 12
    encoder_ffn_dim: int = 3072
    decoder_layers: int = 6
    decoder_attention_heads: int = 12
    decoder_ffn_dim: int = 3072
    max_position_embeddings: int = 1024
    activation_function: str = "gelu"
    head_dim_multiplier: float | int = 2
    dropout: float | int = 0.1
    attention_dropout: float | int = 0.0
    init_std: float = 0.02

    order: str = "beta"
    use_box_labels: bool = True
    use_pointer: bool = True
    direct_task: bool = False
    knows_direct_task: bool = True
    custom_parts: dict[str, str] | None = None

    gumbel_temperature: float | int = 1.0
    label_smoothing: float | int = 0.1
    word_loss_weight: float | int = 1.0
    coordinate_loss_weight: float | int = 1.0

    recipe: str = "default"
    attention_loss_weight: float | int | None = None
    use_fourier_features: bool | None = None
    scale_pointer_attention: bool | None = None
    use_box_prior: bool | None = None
    use_box_proposals: bool | None = None
    residual_heads: bool | None = None
    coordinate_smoothing: float | int | None = None
    box_voting: bool = True

    template_token_ids: Any = None
    special_token_ids: Any = None
    blank_token_ids: Any = None
    bos_token_id: int = 0
    pad_token_id: int = 1
    eos_token_id: int = 2
    decoder_start_token_id: int = 2

    is_encoder_decoder: bool = True
    tie_word_embeddings: bool = True
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if isinstance(self.vlm_config, dict):
            self.vlm_config = Idefics3Config(**self.vlm_config)
        if self.vlm_config is not None:
            text = self.vlm_config.text_config
            self.d_model, self.decoder_layers = text.hidden_size, text.num_hidden_layers
            self.decoder_attention_heads, self.decoder_ffn_dim = text.num_attention_heads, text.intermediate_size
            self.max_position_embeddings = text.max_position_embeddings
        elif self.vision_config is None:
            self.vision_config = {"depths": [3, 4, 6], "hidden_sizes": [256, 512, 1024]}
        if isinstance(self.vision_config, dict):
            is_florence = self.vision_config.get("model_type") == Florence2VisionConfig.model_type
            self.vision_config = (Florence2VisionConfig if is_florence else ResNetConfig)(**self.vision_config)
        if self.template_token_ids is None:
            self.template_token_ids = {name: list(ids) for name, ids in BART_TEMPLATE.items()}
        if self.special_token_ids is None:  # <s>, <pad>, </s>, <unk> and <mask>
            self.special_token_ids = [0, 1, 2, 3, self.marker_token_id - 1]
        if self.blank_token_ids is None:
            self.blank_token_ids = []
        for name, values in ADDITIONS.items():
            if getattr(self, name) is None:
                setattr(self, name, values[-1 if self.recipe == "paper" else int(self.vlm_config is not None)])
        super().__post_init__(**kwargs)

    @property
    def coordinate_token_id(self) -> int:
        """The id of `<loc_0>`."""
        return self.vocab_size - self.num_bins

    @property
    def marker_token_id(self) -> int:
        """The id of the token that starts a label, which is also the number of words."""
        return self.coordinate_token_id - 1

    @property
    def is_florence(self) -> bool:
        return isinstance(self.vision_config, Florence2VisionConfig)

    @property
    def max_prompt_length(self) -> int:
        """Florence-2's image tokens take positions too."""
        return self.max_position_embeddings - (self.grid_size**2 + 1 if self.is_florence else 0)

    @property
    def patch_sizes(self) -> list[int]:
        """The stride of each stage of the backbone that is used, finest first."""
        if self.is_florence:
            return [math.prod(self.vision_config.patch_stride)]
        first = 8 if self.vision_config.downsample_in_first_stage else 4
        return [first * 2 ** (stage - 1) for stage in self.vision_config.out_indices]

    @property
    def tiles_per_side(self) -> int:
        return 1 if self.vlm_config is None else self.image_size // self.vlm_config.vision_config.image_size

    @property
    def grid_size(self) -> int:
        """The number of patches along each side of V′."""
        if self.vlm_config is None:
            return self.image_size // self.patch_sizes[0]
        tower = self.vlm_config.vision_config
        return self.tiles_per_side * (tower.image_size // tower.patch_size)

    @property
    def patch_width(self) -> int:
        """The width of V′."""
        return self.d_model if self.vlm_config is None else self.neck_dim

    def validate_variant(self) -> None:
        for name, choices in (("order", ("alpha", "beta")), ("recipe", ("default", "paper"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        added = [name for name, (*_, paper) in ADDITIONS.items() if getattr(self, name) != paper]
        if self.vlm_config is None and len(self.patch_sizes) > 1:
            added.append("more than one ResNet stage")
        if self.recipe == "paper" and added:
            raise ValueError(f"recipe='paper' adds nothing to the paper, but this has {', '.join(added)}")
        if self.use_box_prior and self.use_box_proposals:
            raise ValueError("use_box_prior and use_box_proposals exclude each other; set one to False")
        places = {"speaker", "selector", "pointer"} if self.use_pointer else {"speaker"}
        if unknown := sorted(set(self.custom_parts or {}) - places):
            raise ValueError(f"custom_parts can replace {', '.join(sorted(places))}, not {', '.join(unknown)}")
        if self.gumbel_temperature <= 0:
            raise ValueError(f"gumbel_temperature must be positive, not {self.gumbel_temperature}")

    def validate_sizes(self) -> None:
        if self.marker_token_id <= 0:
            raise ValueError(f"vocab_size ({self.vocab_size}) must count the words, a marker and {self.num_bins} bins")
        if self.vlm_config is not None:
            tile = self.vlm_config.vision_config.image_size
            if self.image_size % tile or not 1 <= self.tiles_per_side <= MAX_TILES_PER_SIDE:
                raise ValueError(f"image_size ({self.image_size}) must be 1 to {MAX_TILES_PER_SIDE} tiles of {tile} px")
            return
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError(f"d_model ({self.d_model}) must be a multiple of the numbers of attention heads")
        if self.is_florence:
            if self.max_prompt_length <= 0 or self.grid_size > self.vision_config.max_position_embeddings:
                raise ValueError(f"image_size ({self.image_size}) gives more patches than Florence-2 has positions")
        elif (stages := list(self.vision_config.out_indices))[0] < 1 or stages[-1] != len(self.vision_config.depths):
            raise ValueError(f"vision_config must output stages only, its last among them, not {stages}")
        if self.image_size % self.patch_sizes[-1]:
            raise ValueError(f"image_size ({self.image_size}) must be a multiple of {self.patch_sizes[-1]}")


MSGeNConfig.register_for_auto_class("AutoConfig")
