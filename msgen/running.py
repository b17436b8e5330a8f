"""Running a model on prompts, plainly or through the tuned path."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from peft import PeftModel
from torch.nn.utils.rnn import pad_sequence

from modeling_msgen.reasoner_msgen import MSGeNMemory

from .photos import Photo, SightCache
from .tuned import StateTree, is_tunable, make_twin, weights_signature

type Optimize = bool | Literal["lossless"]


@dataclass
class Prompts:
    """A batch that the encoder has read."""

    model: Any
    input_ids: torch.Tensor
    memory: MSGeNMemory

    def generate(self, **options: Any) -> torch.Tensor:
        if self.memory.lookup is not None:
            options |= {"use_cache": False, "cache_implementation": None}
        output = self.model.generate(input_ids=self.input_ids, decoder_memory=self.memory, **options)
        return getattr(output, "sequences", output)

    def force(self, targets: Sequence[list[int]]) -> Any:
        """Teacher forcing: position i of the output predicts token i of a target. Each prompt has equally many."""
        start = self.model.config.decoder_start_token_id
        ids, mask = _padded(self.model, [[start, *target[:-1]] for target in targets])
        return self.model(decoder_memory=self.memory, decoder_input_ids=ids, decoder_attention_mask=mask)


class Reader:
    """Encodes the prompts of one batch. On the tuned path they all share a tree of states."""

    def __init__(self, model: Any, sights: SightCache, use_tree: bool) -> None:
        self.model, self.sights = model, sights
        self.tree = StateTree(model) if use_tree else None

    def __call__(self, photos: list[Photo], prompts: Sequence[list[int]]) -> Prompts:
        ids, mask = _padded(self.model, prompts)
        encoded = self.model.encoder(ids, attention_mask=mask, sight=self.sights(photos), return_dict=True)
        memory = MSGeNMemory(encoded, key_values={})
        if self.tree is not None:
            memory.lookup = self.tree.add_prompts([photo.key for photo in photos], prompts, encoded.last_hidden_state)
        return Prompts(self.model, ids, memory)

    def apart(self) -> Any:
        """A reader for photos that share nothing with this batch, and would only make its tree larger."""
        return Reader(self.model, self.sights, self.tree is not None)


class Runner:
    """Holds the tuned twin and the photos that it has seen, until the model's weights or adapters change."""

    def __init__(self, optimize: Optimize) -> None:
        if optimize not in (True, False, "lossless"):
            raise ValueError(f"optimize must be True, False or 'lossless', not {optimize!r}")
        self.optimize = optimize
        self._lock = threading.RLock()
        self._signature: list[Any] | None = None
        self._twin: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a data loader's worker gets, starts empty."""
        return Runner, (self.optimize,)

    @contextmanager
    def reading(self, model: Any) -> Iterator[Reader]:
        """One batch at a time, whichever thread it comes from."""
        model = model.get_base_model() if isinstance(model, PeftModel) else model
        with self._lock:
            if not self.optimize or not is_tunable(model):
                yield Reader(model, SightCache(model.encoder), use_tree=False)
                return
            if (signature := weights_signature(model)) != self._signature:
                self._signature = self._twin = None
                self._twin = make_twin(model, lossless=self.optimize == "lossless")
                self._sights, self._signature = SightCache(self._twin.encoder), signature
            self._twin.generation_config = model.generation_config
            yield Reader(self._twin, self._sights, use_tree=model.config.vlm_config is not None)


def _padded(model: Any, rows: Sequence[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=model.config.pad_token_id)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return ids.to(model.device), mask.to(model.device)
