"""Opening a saved model together with its processor."""

import os
from typing import Any

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA
from processing_msgen import MSGeNProcessor

from .building import PROCESSOR_SETTINGS, check_settings

# Settings that trained weights do not depend on, or that further training can adapt them to.
ADJUSTABLE = {
    *("order", "use_box_labels", "direct_task", "freeze_batch_norm", "dropout", "attention_dropout"),
    "coordinate_smoothing",
    *("gumbel_temperature", "label_smoothing", "word_loss_weight", "coordinate_loss_weight", "attention_loss_weight"),
}


def load_checkpoint(
    name: str | os.PathLike[str], dtype: Any = None, revision: str = "main", **settings: Any
) -> tuple[MSGeNForExplainedVQA, MSGeNProcessor]:
    """Load a folder or a Hub id with the installed code. `settings` change the config and the processor alike."""
    check_settings(settings)
    name = os.fspath(name)
    if not os.path.isdir(name) and (name.count("/") != 1 or name.startswith((".", "/"))):
        raise FileNotFoundError(f"{name} is neither a folder nor a Hub id such as org/name")
    saved, _ = MSGeNConfig.get_config_dict(name, revision=revision)
    if saved.get("model_type") != MSGeNConfig.model_type:
        raise ValueError(f"{name} is not an MSGeN checkpoint: its config.json is missing or of another model")
    config, wanted = MSGeNConfig(**saved), MSGeNConfig(**{**saved, **settings})
    if fixed := [key for key in settings if key not in ADJUSTABLE and getattr(wanted, key) != getattr(config, key)]:
        raise ValueError(f"the weights of {name} fix {', '.join(fixed)}; a new model is needed to change them")
    model = MSGeNForExplainedVQA.from_pretrained(
        name, config=wanted, dtype=dtype, revision=revision, use_safetensors=True
    )
    shared = {key: getattr(wanted, key) for key in PROCESSOR_SETTINGS}
    processor = MSGeNProcessor.from_pretrained(name, revision=revision, trust_remote_code=False, **shared)
    return model, processor
