"""The output grammar, as an automaton over token ids that knows how many tokens each state still needs."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple

from .configuration_msgen import MSGeNConfig


class Kind(Enum):
    """Tokens that the grammar does not tell apart. Tokens of the template stand for themselves."""

    WORD = auto()
    BLANK = auto()  # white space: legal wherever a word is, but it does not fill an answer or a label
    MARKER = auto()
    COORDINATE = auto()
    SPECIAL = auto()  # never legal


Symbol = Kind | int


class Slot(IntEnum):
    """What comes next in an explanation."""

    TEXT = auto()
    LABEL = auto()
    LABEL_OR_X1 = auto()
    Y1 = auto()
    X2 = auto()
    Y2 = auto()


class Section(NamedTuple):
    """Free text (`"answer"` or `"explanation"`) or none, then the tokens that close it.

    The last section ends with the end token instead, and must not spell its `closer`.
    """

    text: str | None
    closer: tuple[int, ...] = ()


class State(NamedTuple):
    section: int = 0
    matched: int = 0  # how much of the closer the last tokens spell
    filled: bool = False  # whether the section has any content before those
    slot: Slot = Slot.TEXT


class Grammar:
    """One template: alpha, beta, or the direct task."""

    start = State()

    def __init__(self, config: MSGeNConfig, direct: bool) -> None:
        self.use_box_labels = config.use_box_labels
        self.marker_id = config.marker_token_id
        self.sections = _sections(config, direct)
        self.end = State(len(self.sections))
        self.eos_id = config.eos_token_id
        self.literals = {self.eos_id, *(token for section in self.sections for token in section.closer)}
        self.blanks = set(config.blank_token_ids)
        self.symbols: dict[int, Symbol] = {
            **dict.fromkeys(config.blank_token_ids, Kind.BLANK),
            **dict.fromkeys(config.special_token_ids, Kind.SPECIAL),
            **{token: token for token in self.literals},
            self.marker_id: Kind.MARKER,
        }
        self.edges = self._explore()
        self.needed = self._distances_to_end()

    def advance(self, state: State, token: int) -> State:
        """The state after `token`. An illegal token, which only a dead beam holds, leads to the end."""
        return self.edges[state].get(self._symbol(token), self.end)

    def allows(self, state: State, token: int) -> bool:
        return self._symbol(token) in self.edges[state]

    def legal(self, state: State, remaining: int, reserve: int = 0) -> frozenset[Symbol]:
        """The symbols after which the template can still be finished, with `remaining` tokens in all.

        An answer that is yet to begin keeps `reserve` more tokens than the one it must have.
        """
        if self.sections[-1].text == "answer" and state.section < len(self.sections) - 1:
            remaining -= reserve
        symbols = frozenset(symbol for symbol, target in self.edges[state].items() if self.needed[target] < remaining)
        return symbols or frozenset([self.eos_id])  # finished rows and dead beams still need a token

    def _symbol(self, token: int) -> Symbol:
        return Kind.COORDINATE if token > self.marker_id else self.symbols.get(token, Kind.WORD)

    def _step(self, state: State, symbol: Symbol) -> State | None:
        if state == self.end:
            return None
        if state.slot != Slot.TEXT:
            return self._step_in_region(state, symbol)
        text, closer = self.sections[state.section]
        is_last = state.section == len(self.sections) - 1
        if symbol == self.eos_id:
            return self.end if is_last and (state.filled or state.matched) else None
        if closer and symbol == closer[state.matched]:
            if state.matched + 1 < len(closer):
                return state._replace(matched=state.matched + 1)
            return State(state.section + 1) if not is_last and (state.filled or text is None) else None
        if text is None:
            return None
        if symbol in (Kind.MARKER, Kind.COORDINATE):
            opener, slot = (Kind.MARKER, Slot.LABEL) if self.use_box_labels else (Kind.COORDINATE, Slot.Y1)
            return State(state.section, filled=True, slot=slot) if text == "explanation" and symbol == opener else None
        # A closer that broke off was content after all, and this token may begin another.
        filled = state.filled or state.matched > 0 or not self._is_blank(symbol)
        return State(state.section, int(symbol in closer[:1]), filled)

    def _step_in_region(self, state: State, symbol: Symbol) -> State | None:
        if symbol == Kind.COORDINATE:
            if state.slot == Slot.LABEL:
                return None
            return state._replace(slot=Slot.TEXT if state.slot == Slot.Y2 else Slot(state.slot + 1))
        if state.slot > Slot.LABEL_OR_X1 or symbol in (Kind.MARKER, self.eos_id):
            return None
        return state if self._is_blank(symbol) else state._replace(slot=Slot.LABEL_OR_X1)

    def _is_blank(self, symbol: Symbol) -> bool:
        return symbol == Kind.BLANK or symbol in self.blanks

    def _explore(self) -> dict[State, dict[Symbol, State]]:
        alphabet: list[Symbol] = [Kind.WORD, Kind.BLANK, Kind.MARKER, Kind.COORDINATE, *self.literals]
        edges: dict[State, dict[Symbol, State]] = {}
        pending = [self.start]
        while pending:
            state = pending.pop()
            if state not in edges:
                steps = {symbol: self._step(state, symbol) for symbol in alphabet}
                edges[state] = {symbol: target for symbol, target in steps.items() if target is not None}
                pending += edges[state].values()
        return edges

    def _distances_to_end(self) -> dict[State, int]:
        needed = {self.end: 0}
        for distance in range(1, len(self.edges)):
            needed |= {
                state: distance
                for state, edges in self.edges.items()
                if state not in needed and any(target in needed for target in edges.values())
            }
        return needed


def _sections(config: MSGeNConfig, direct: bool) -> list[Section]:
    ids = {name: tuple(tokens) for name, tokens in config.template_token_ids.items()}
    if direct:  # under alpha, an answer that held the separator would be read as explained
        separator = ids["explanation_separator"] if config.order == "alpha" else ()
        return [Section(None, ids["answer_opening"]), Section("answer", separator)]
    first, second = ("explanation", "answer") if config.order == "beta" else ("answer", "explanation")
    return [Section(None, ids[f"{first}_opening"]), Section(first, ids[f"{second}_separator"]), Section(second)]
