"""Teaching the box proposals from labels alone, before the language model trains.

The language model is most of a step's cost, and boxes need many more passes than words do.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import nn

from modeling_msgen.loss_msgen import proposal_loss
from modeling_msgen.proposals_msgen import BoxRequests, Proposals, asked_patches, find_requests

from .arguments import MSGeNTrainingArguments
from .batching import MSGeNCollator, PhotoGroups
from .data import photo_source
from .output import POINTER_FOLDER, last_whole_checkpoint
from .trainer import CarefulTrainer

MAX_RECORDS_PER_GROUP = 16


class BoxLearner(nn.Module):
    """The neck and the proposer of `model`, which it trains in place."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.neck, self.proposer = model.encoder.vision.neck, model.proposer
        # Not as modules: the rest of the model is neither trained nor saved here.
        self.settings, self.embed = model.config, model.encoder.embed
        self.shift = model.prepare_decoder_input_ids_from_labels

    def propose(
        self, vision_features: torch.Tensor, photos: torch.Tensor, input_ids: torch.Tensor, targets: torch.Tensor
    ) -> tuple[BoxRequests, Proposals]:
        """`photos` gives each record's row of `vision_features`."""
        with torch.no_grad():
            steps = targets >= self.settings.coordinate_token_id
            requests = find_requests(self.settings, self.shift(targets), steps, self.embed)
        asked = asked_patches(self.settings, input_ids)[requests.rows]
        return requests, self.proposer(self.neck(vision_features), photos[requests.rows], requests, asked)

    def forward(self, **batch: torch.Tensor) -> dict[str, torch.Tensor]:
        batch.pop("num_items_in_batch", None)
        requests, proposals = self.propose(**batch)
        return {"loss": proposal_loss(self.settings, proposals, requests.bins) / max(1, len(requests.bins))}


@dataclasses.dataclass
class BoxCollator:
    collator: MSGeNCollator

    def __call__(self, groups: Sequence[Any]) -> dict[str, torch.Tensor]:
        assert self.collator.vision_cache is not None
        features = [self.collator.vision_cache[photo_source(group[0]["image"])] for group in groups]
        text = self.collator.encode_text([record for group in groups for record in group])
        return {
            "vision_features": torch.stack(features),
            "photos": torch.tensor([index for index, group in enumerate(groups) for _ in group]),
            "input_ids": text["input_ids"],
            "targets": text["labels"],
        }


def train_pointer(model: Any, collator: MSGeNCollator, records: Dataset, args: MSGeNTrainingArguments) -> None:
    """A run of its own, in the output's `pointer` folder."""
    folder = os.path.join(str(args.output_dir), POINTER_FOLDER)
    own = dataclasses.replace(
        args,
        output_dir=folder,
        num_train_epochs=args.pointer_epochs,
        max_steps=-1,
        learning_rate=args.pointer_learning_rate,
        gradient_accumulation_steps=1,
        gradient_checkpointing=False,
        activation_checkpointing=False,  # its newer name
        eval_strategy="no",
        save_strategy="epoch",
        load_best_model_at_end=False,
        push_to_hub=False,
        remove_unused_columns=False,
        ddp_find_unused_parameters=True,  # the proposer's input from reasoning states
    )
    groups = PhotoGroups(records, MAX_RECORDS_PER_GROUP, args.seed)
    trainer = CarefulTrainer(BoxLearner(model), own, BoxCollator(collator), groups)
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(folder))
