"""The vision-language trunk's reasoning states, as a tree of tokens in which each is computed once.

Questions on one photo, the two tasks of one question, beams and candidate answers all branch off what they share. The
nodes form one sequence, and each attends to its ancestors. So nothing is padded or reordered, a finished row costs
nothing, scoring an output finds its states ready, and a wrong guess at the next words is only an unused branch.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from modeling_msgen.reasoner_msgen import StateLookup

NO_PARENT = -1
# Of nodes in one pass. A pass attends back to its first node's photo, so short ones keep other photos out of it.
PASS_LENGTH = {True: 192, False: 4096}  # by whether it is on a CPU
# With so few rows a pass waits for the weights to be read, and a few more nodes come almost free.
MAX_DRAFTING_ROWS, DRAFT_LENGTH = 2, 3


class StateTree:
    """It is also the Reasoner's cache, through `update`."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config
        self._children: dict[tuple[int, Hashable], int] = {}
        self._paths: list[list[int]] = []  # each node's ancestors and itself
        self._pending: list[torch.Tensor | int] = []  # the newest nodes' embeddings or tokens
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._span = (0, 0, 0)  # of the running pass: the first node that it reads, and those that it computes

    def add_prompts(
        self, photos: Sequence[Hashable], prompts: Sequence[list[int]], embeds: torch.Tensor
    ) -> StateLookup:
        """`embeds` is the encoder's output for `prompts`, padded on the right."""
        ends = []
        for photo, prompt, row in zip(photos, prompts, embeds, strict=True):
            node = NO_PARENT
            for position, token in enumerate(prompt):
                # An asked box's embeddings depend on all its corners.
                is_corner = token >= self.config.coordinate_token_id
                key = photo if position == 0 else tuple(prompt[position : position + 4]) if is_corner else token
                known = self._children.get((node, key))
                node = self._add(node, key, row[position]) if known is None else known
            ends.append(node)
        return functools.partial(self._states, ends, prompts)

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> tuple[Any, ...]:
        first, _start, stop = self._span
        return tuple(self._store((layer, name), new)[:, :, first:stop] for name, new in enumerate((keys, values)))

    def _states(
        self, ends: list[int], prompts: Sequence[list[int]], ids: torch.Tensor, wanted: torch.Tensor, is_growing: bool
    ) -> torch.Tensor:
        nodes, tips = np.zeros(ids.shape, np.int64), []
        lengths = wanted.flip(1).cummax(1).values.sum(1).tolist()
        for index, (row, length) in enumerate(zip(ids.tolist(), lengths, strict=True)):
            if length:
                example = index * len(ends) // len(ids)
                nodes[index, :length] = path = self._follow(ends[example], row[:length])
                tips.append((path[-1], prompts[example], row))
        if is_growing and self._pending and len(tips) <= MAX_DRAFTING_ROWS:
            for tip, prompt, row in tips:
                for draft in self._drafts(prompt, row):
                    self._follow(tip, draft)
        while self._pending:
            self._run(PASS_LENGTH[ids.is_cpu])
        return self._buffers["states"][0, 0, torch.from_numpy(nodes)]

    def _follow(self, node: int, tokens: Sequence[int]) -> list[int]:
        path = []
        for token in tokens:
            known = self._children.get((node, token))
            path.append(node := self._add(node, token, token) if known is None else known)
        return path

    def _add(self, parent: int, key: Hashable, content: torch.Tensor | int) -> int:
        node = self._children[parent, key] = len(self._paths)
        self._paths.append([node] if parent == NO_PARENT else [*self._paths[parent], node])
        self._pending.append(content)
        return node

    def _drafts(self, prompt: list[int], row: list[int]) -> Iterator[list[int]]:
        """Guesses at what follows `row`. An explanation mostly repeats its question, with boxes put in."""
        marker, template = self.config.marker_token_id, self.config.template_token_ids
        closer = template["answer_separator" if self.config.order == "beta" else "explanation_separator"]
        *said, last = (token for token in row if token < marker)
        if row[-1] > marker:
            yield closer
        elif row[-1] < marker and last not in closer:
            yield [marker]
        for source in (closer, prompt, said):
            if last in source:
                after = len(source) - source[::-1].index(last)
                yield list(itertools.takewhile(lambda token: token < marker, source[after : after + DRAFT_LENGTH]))
                return

    def _run(self, limit: int) -> None:
        start = len(self._paths) - len(self._pending)
        contents, self._pending = self._pending[:limit], self._pending[limit:]
        paths, device = self._paths[start : start + len(contents)], self.model.device
        first, _, stop = self._span = min(path[0] for path in paths), start, start + len(paths)

        tokens = [content if isinstance(content, int) else 0 for content in contents]
        embeds = self.model.encoder.embed(torch.tensor(tokens, device=device))
        if given := {index: content for index, content in enumerate(contents) if not isinstance(content, int)}:
            embeds[list(given)] = torch.stack(list(given.values()))
        bias = np.full((len(paths), stop), -np.inf, np.float32)
        for row, path in zip(bias, paths, strict=True):
            row[path] = 0
        mask = torch.from_numpy(bias[:, first:]).to(device, embeds.dtype).contiguous()[None, None]
        positions = torch.tensor([[len(path) - 1 for path in paths]], device=device)
        self._store("states", self.model.decoder.run(embeds[None], mask, positions, self).last_hidden_state[None])

    def _store(self, name: Hashable, new: torch.Tensor) -> torch.Tensor:
        """Put the running pass's part, (1, heads, nodes, width), in a buffer that grows by doubling."""
        _, start, stop = self._span
        buffer = self._buffers.get(name, new[:, :, :0])
        if buffer.shape[2] < stop:
            kept, buffer = buffer[:, :, :start], new.new_empty(1, new.shape[1], 2 * len(self._paths), new.shape[3])
            buffer[:, :, :start], self._buffers[name] = kept, buffer
        buffer[:, :, start:stop] = new
        return buffer
