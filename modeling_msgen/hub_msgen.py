"""Putting a saved model or adapter on the Hub, privately and with a model card."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from .configuration_msgen import MSGeNConfig

GENERATED = "This model card has been automatically generated."  # as in the card that the processor's push leaves
MODEL_SNIPPET = """\
from PIL import Image
from transformers import AutoModel, AutoProcessor

processor = AutoProcessor.from_pretrained("{repo_id}", trust_remote_code=True)
model = AutoModel.from_pretrained("{repo_id}", trust_remote_code=True)

photo = Image.open("photo.jpg")
ids = model.generate(**processor(images=photo, text="What is in the photo?", return_tensors="pt"))
print(processor.post_process_explanations(ids, target_sizes=[(photo.height, photo.width)]))"""
ADAPTER_SNIPPET = """\
import msgen

vqa = msgen.load("{repo_id}"{base})
print(vqa(image="photo.jpg", question="What is in the photo?"))"""


def publish(
    folder: str | os.PathLike[str],
    repo_id: str,
    config: MSGeNConfig,
    *,
    base: str | None = None,
    data: str | None = None,
    metrics: Mapping[str, float] | None = None,
    tags: Sequence[str] | str | None = None,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    **commit: Any,
) -> Any:
    """Upload all of `folder`, which was written for the purpose, as one commit.

    Args:
        base: For an adapter, the Hub id of its base.
        data, metrics, tags: For the card. A card that someone has written is left alone.
        private: Only `False` makes a new repository public.
        commit: `commit_message`, `commit_description` and `create_pr`.
    """
    api, is_adapter = HfApi(token=token), (Path(folder) / ADAPTER_CONFIG_NAME).exists()
    repo_id = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
    if revision is not None and not revision.startswith("refs/pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    if api.file_exists(repo_id, CONFIG_NAME if is_adapter else ADAPTER_CONFIG_NAME, revision=revision):
        raise ValueError(f"{repo_id} holds {'a full model' if is_adapter else 'an adapter'}; choose another repository")
    (path := Path(folder) / "README.md").unlink(missing_ok=True)  # PEFT's, which names the base's folder
    has_card = api.file_exists(repo_id, path.name, revision=revision)
    if (
        not has_card
        or GENERATED.encode() in Path(api.hf_hub_download(repo_id, path.name, revision=revision)).read_bytes()
    ):
        _card(repo_id, config, is_adapter, base, data, metrics or {}, [tags] if isinstance(tags, str) else tags).save(
            path
        )
    return api.upload_folder(repo_id=repo_id, folder_path=os.fspath(folder), revision=revision, **commit)


def _card(
    repo_id: str,
    config: MSGeNConfig,
    is_adapter: bool,
    base: str | None,
    data: str | None,
    metrics: Mapping[str, float],
    tags: Sequence[str] | None,
) -> ModelCard:
    header = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="visual-question-answering",
        base_model=base or config.donors or None,
        tags=["msgen", *(tags or [])],
    )
    facts = {
        "Trunk": "the paper's" if config.vlm_config is None else "vision-language",
        "Donor": ", ".join(config.donors or []) or "none on the Hub",
        **({"Adapter of": base or "a model that is not on the Hub; ask the author for it"} if is_adapter else {}),
        "Output": f"order {config.order}, at {config.image_size} px",
        "Data": data or "not recorded",
        **{f"Validation `{name}`": f"{value:.4g}" for name, value in metrics.items()},
    }
    snippet = ADAPTER_SNIPPET if is_adapter else MODEL_SNIPPET
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"<!-- {GENERATED} Delete this line, and later pushes will keep your edits. -->",
        f"# {repo_id}",
        "An MSGeN model: it answers a question about a photo and explains the answer in words and boxes.",
        "| | |\n|---|---|\n" + "\n".join(f"| {name} | {value} |" for name, value in facts.items()),
        f"```python\n{snippet.format(repo_id=repo_id, base='' if base else ', base=BASE_FOLDER')}\n```",
        "A fluent explanation can be wrong.",
    ]
    return ModelCard("\n\n".join(parts) + "\n")
