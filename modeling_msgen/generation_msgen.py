"""The Selector-aware logits processor, and the settings of one call to `generate`."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, LogitsProcessor

from .configuration_msgen import MSGeNConfig
from .grammar_msgen import Grammar, Kind, Slot, Symbol
from .proposals_msgen import Proposals

DEFAULT_MAX_LENGTH = 128
# A long explanation must leave this many extra tokens to the answer, or a quarter of the spare room if that is less.
ANSWER_RESERVE = 7


class Options(NamedTuple):
    """What the grammar leaves open in each row, (rows,). Where neither is, the next token is forced."""

    speak: torch.Tensor
    point: torch.Tensor


class OpenBox(NamedTuple):
    """The box that a row is writing, or would begin next."""

    key: tuple[int, ...]  # the example and the ids before x1, since beams change rows
    bins: list[int]  # so far


class MSGeNLogitsProcessor(LogitsProcessor):
    """Lets the Selector choose the module at each step, and holds the output to the grammar.

    One object serves one call of `generate`. Processors run after `forward`, but `forward` should compute only the
    head that is needed, so each step has three parts: `plan` reads the grammar's state from the ids, `forward` routes
    by it and hands its logits to `constrain`, and `__call__` has the last word after the caller's own processors.

    A token's final score is its log-probability among the chosen module's legal tokens, plus the Selector's
    log-probability where it had a choice. A forced token scores zero.
    """

    def __init__(
        self,
        config: MSGeNConfig,
        input_ids: torch.Tensor,
        max_length: int,
        max_new_tokens: int | None = None,
        prefixes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        template = config.template_token_ids
        if max(max(ids) for ids in template.values()) >= config.marker_token_id:
            raise ValueError(
                "the config's template is not in its vocabulary; build it as MSGeNConfig(**processor.config_settings())"
            )
        self.prefixes = [()] * len(input_ids) if prefixes is None else prefixes
        if len(self.prefixes) != len(input_ids):
            raise ValueError(f"got {len(input_ids)} questions but {len(self.prefixes)} decoder_prefixes")
        self.config = config
        self.max_length = max_length
        self.max_new_tokens = max_new_tokens
        direct = [config.direct_task or _contains(row, template["direct_prompt"]) for row in input_ids.tolist()]
        grammars = {flag: Grammar(config, flag) for flag in set(direct)}
        self.grammars = [grammars[flag] for flag in direct]
        self._masks: dict[tuple[Grammar, frozenset[Symbol]], torch.Tensor] = {}
        self._started = False
        self._proposals: dict[tuple[int, ...], Proposals] = {}
        self._unread = 0

    def plan(self, ids: torch.Tensor) -> None:
        """Work out which tokens are legal after `ids`, (rows, length). Beams are reordered, so nothing is carried."""
        if not self._started:
            self._start(ids)
        self.ids, first = ids, self.config.coordinate_token_id
        self._boxes: list[OpenBox] = []
        masks, flags, floors, given = [], [], [], {}
        for index, row in enumerate(ids.tolist()):
            grammar = self.grammars[example := index * len(self.grammars) // len(ids)]
            state = functools.reduce(grammar.advance, row[1:], grammar.start)
            symbols = grammar.legal(state, self.max_length - len(row), self.reserve)
            masks.append(self._mask(grammar, symbols, ids.device))
            start = len(row) - max(state.slot - Slot.LABEL_OR_X1, 0)
            self._boxes.append(box := OpenBox((example, *row[:start]), [token - first for token in row[start:]]))
            speak, point = len(symbols - {Kind.COORDINATE}) > 1, Kind.COORDINATE in symbols
            if len(row) <= len(prefix := self.prefixes[example]):
                given[index], speak, point = prefix[len(row) - 1], False, False
            flags.append((speak, point, speak or (point and box.key not in self._proposals)))
            # x2 ≥ x1 and y2 ≥ y1
            floors.append(row[-2] if state.slot in (Slot.X2, Slot.Y2) else 0)
        coordinates = torch.arange(first, self.config.vocab_size, device=ids.device)
        self.legal = torch.stack(masks)
        self.legal[:, first:] &= coordinates >= torch.tensor(floors, device=ids.device)[:, None]
        if given:
            self.legal[list(given)] = False
            self.legal[list(given), list(given.values())] = True
        *options, self.needs_states = torch.tensor(flags, device=ids.device).T
        self.options = Options(*options)
        self.selector_scores = torch.zeros(len(ids), device=ids.device)

    def unread(self, count: int, may_wait: bool) -> torch.Tensor | None:
        """The ids that the Reasoner's cache lacks, now that `count` more have come; or `None` while they can wait.

        A forced token needs no reasoning state, nor do the later edges of a proposed box. They are read in one pass.
        """
        self._unread = min(self._unread + count, self.ids.shape[1])
        if may_wait and not self.needs_states.any():
            return None
        count, self._unread = self._unread, 0
        return self.ids[:, -count:]

    def choose(self, selector_logits: torch.Tensor) -> Options:
        """Close the less likely module in the rows where both are open."""
        speak, point = self.options
        choice, speaks = speak & point, selector_logits >= 0
        self.selector_scores = torch.where(choice, torch.nn.functional.logsigmoid(selector_logits.float().abs()), 0.0)
        first = self.config.coordinate_token_id
        self.legal[choice & speaks, first:] = False
        self.legal[choice & ~speaks, :first] = False
        return Options(speak & ~(choice & ~speaks), point & ~(choice & speaks))

    def keep(self, rows: torch.Tensor, proposals: Proposals) -> None:
        """Remember the proposals for the open boxes of `rows`: they serve all four edges."""
        for row, *parts in zip(rows.tolist(), *proposals, strict=True):
            self._proposals[self._boxes[row].key] = Proposals(*parts)

    def edge_logits(self, point: torch.Tensor) -> torch.Tensor:
        """From the kept proposals, for the rows that `point` marks, (those rows, bins)."""
        boxes = [self._boxes[row] for row in point.nonzero()[:, 0].tolist()]
        proposals = Proposals(*map(torch.stack, zip(*(self._proposals[box.key] for box in boxes), strict=True)))
        bins = self.ids.new_tensor([[*box.bins, 0, 0, 0, 0][:4] for box in boxes])
        return proposals.logits(bins, self.config.num_bins)[range(len(boxes)), [len(box.bins) for box in boxes]]

    def constrain(self, logits: torch.Tensor) -> torch.Tensor:
        """Mask this step's logits, (rows, vocabulary), and keep them in case other processors leave no legal token."""
        self.logits = logits.masked_fill_(~self.legal, -torch.inf)
        return self.logits

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = torch.where(self.legal, scores, -torch.inf)
        blocked = scores.amax(-1) == -torch.inf
        scores[blocked] = self.logits[blocked]
        return scores.log_softmax(-1).add_(self.selector_scores[:, None])

    def warn_if_limited(self, sequences: torch.Tensor) -> None:
        """Warn if the length limit, and not the model, ended any text of the finished `sequences`."""
        for index, row in enumerate(sequences.tolist()):
            grammar = self.grammars[index * len(self.grammars) // len(sequences)]
            state = grammar.start
            for length, token in enumerate(row[1:], 1):
                legal = grammar.legal(state, self.max_length - length, self.reserve)
                if Kind.WORD in grammar.edges[state] and Kind.WORD not in legal:
                    message = "the length limit ended an explanation or an answer early; raise max_new_tokens"
                    warnings.warn(message, stacklevel=2)
                    return
                state = grammar.advance(state, token)

    def _start(self, ids: torch.Tensor) -> None:
        self._started = True
        length = ids.shape[1]
        if self.max_new_tokens is not None:
            self.max_length = length + self.max_new_tokens
        self.max_length = min(self.max_length, self.config.max_position_embeddings)
        needed = 0
        rows = ids[:: len(ids) // len(self.grammars)].tolist()
        for grammar, row, prefix in zip(self.grammars, rows, self.prefixes, strict=True):
            state = functools.reduce(grammar.advance, row[1:], grammar.start)
            if state == grammar.end:
                raise ValueError(f"decoder_input_ids must be an unfinished start of the template, not {row}")
            for token in (rest := prefix[length - 1 :]):
                if not grammar.allows(state, token):
                    raise ValueError(f"decoder_prefixes must be starts of the template, not {list(prefix)}")
                state = grammar.advance(state, token)
            needed = max(needed, len(rest) + grammar.needed[state])
        if needed > self.max_length - length:
            raise ValueError(
                f"the length limit is too short for the template, which needs max_new_tokens >= {needed} "
                f"(max_length >= {length + needed}); there is room for {self.max_length - length}"
            )
        self.reserve = min(ANSWER_RESERVE, (self.max_length - length - needed) // 4)

    def _mask(self, grammar: Grammar, symbols: frozenset[Symbol], device: torch.device) -> torch.Tensor:
        if (grammar, symbols) not in self._masks:
            mask = torch.full((self.config.vocab_size,), Kind.WORD in symbols, device=device)
            mask[self.config.coordinate_token_id :] = Kind.COORDINATE in symbols
            mask[list(grammar.symbols)] = mask.new_tensor([symbol in symbols for symbol in grammar.symbols.values()])
            self._masks[grammar, symbols] = mask
        return self._masks[grammar, symbols]


def generation_setting(name: str, kwargs: dict[str, Any], *configs: GenerationConfig | None) -> Any:
    """The value that `generate` will use: the call's, else that of the first config that sets it."""
    if name in kwargs:
        return kwargs[name]
    return next((value for config in configs if (value := getattr(config, name, None)) is not None), None)


def _contains(ids: list[int], part: list[int]) -> bool:
    return any(ids[start : start + len(part)] == part for start, token in enumerate(ids) if token == part[0])
