"""Model-labelled boxes for the nouns that COCO's classes lack, from an open-vocabulary detector."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import AutoTokenizer, OwlViTForObjectDetection
from transformers.image_transforms import center_to_corners_format
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from processing_msgen import MSGeNImageProcessor, load_photo

from ..data.annotations import Scene
from .sentences import find_nouns

DETECTOR = "google/owlvit-base-patch32"
MIN_SCORE = 0.025  # below this, most boxes miss a thing that is known to be there
MIN_MENTIONS = 2


class Detector:
    """OWL-ViT with a fixed list of names, whose text is encoded once."""

    @torch.no_grad()
    def __init__(self, name: str, names: Sequence[str], dtype: torch.dtype) -> None:
        loader: Any = OwlViTForObjectDetection
        self.model = loader.from_pretrained(name)
        texts = AutoTokenizer.from_pretrained(name)(list(names), padding=True, truncation=True, return_tensors="pt")
        self.queries = self.model.owlvit.get_text_features(texts.input_ids, texts.attention_mask).pooler_output
        self.model.owlvit.vision_model.to(dtype)  # the heads stay in fp32, or boxes would be rounded
        side = self.model.config.vision_config.image_size
        self.image_processor = MSGeNImageProcessor(
            size={"height": side, "width": side}, image_mean=OPENAI_CLIP_MEAN, image_std=OPENAI_CLIP_STD
        )
        self.dtype = dtype

    @torch.no_grad()
    def __call__(self, photo: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Each name's best score, (names,), and that box in fractions of the photo's sides, (names, 4)."""
        pixel_values = self.image_processor([load_photo(photo)], return_tensors="pt")["pixel_values"]
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            grid = self.model.image_embedder(pixel_values.to(self.dtype))[0].float()
        patches = grid.flatten(1, 2)
        scores, best = self.model.class_predictor(patches, self.queries[None])[0][0].sigmoid().max(0)
        boxes: Any = center_to_corners_format(self.model.box_predictor(patches, grid)[0, best])
        return scores, boxes


def name_shares(graphs: Sequence[Scene], captions: Iterable[str], known: Collection[str]) -> dict[str, float]:
    """The names to look for, other than those `known`, each with the share of scene graphs that have it."""
    counts = Counter(name for scene in graphs for name in scene.names)
    nouns = Counter(noun for caption in captions for noun in find_nouns(caption))
    names = {*counts, *(noun for noun, count in nouns.items() if count >= MIN_MENTIONS)} - set(known)
    return {name: counts[name] / len(graphs) for name in sorted(names)}


def detect_things(
    scenes: Sequence[Scene],
    found: Sequence[tuple[torch.Tensor, torch.Tensor]],
    shares: Mapping[str, float],
    captions: Mapping[str, list[str]],
) -> Iterator[Scene]:
    """The scenes with what a `Detector` of the names in `shares` has `found`, in place of their own things.

    Scores do not compare across names: "sky" is always low. So each name goes to its own best photos, as large a share
    of them as it has of the scene graphs, and to those whose captions use it.
    """
    names, scores = list(shares), torch.stack([scores for scores, _ in found])
    ranks = scores.argsort(dim=0, descending=True, stable=True).argsort(dim=0)
    is_best = ranks < len(scenes) * torch.tensor(list(shares.values()))
    for row, (scene, (_, boxes)) in enumerate(zip(scenes, found, strict=True)):
        words = set(re.findall(r"\w+", " ".join(captions.get(scene.id, ())).lower()))
        is_kept = (is_best[row] | torch.tensor([name in words for name in names])) & (scores[row] >= MIN_SCORE)
        labelled = dataclasses.replace(scene, things={}, exhaustive=frozenset(), crowded=set())
        for index in is_kept.nonzero()[:, 0].tolist():
            x1, y1, x2, y2 = (boxes[index] * torch.tensor([scene.width, scene.height] * 2)).tolist()
            labelled.add(str(index), names[index], [x1, y1, x2 - x1, y2 - y1])
        yield labelled
