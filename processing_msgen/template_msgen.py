"""The output templates of the paper's section 4.5.1, between grounded text and token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from .boxes_msgen import Size, bins_to_box, box_to_bins
from .notation_msgen import Piece, Region, check_text, format_notation, parse_notation
from .prompts_msgen import Frame

MARKER_TOKEN = "<label>"
MAX_KNOWN = 20_000
# beta: `Because Y. Answer: A`. alpha: `Answer: A. Because Y`. The direct task: `Answer: A`.
PHRASES = {
    "explanation_opening": "Because",
    "answer_separator": ". Answer:",
    "answer_opening": "Answer:",
    "explanation_separator": ". Because",
}


def bare_explanation(text: str) -> str:
    """Without what the template puts around it, which people type too."""
    return text.strip().removeprefix("Because ").removesuffix(".")


@dataclass
class Output:
    """A parsed sequence. Positions index its ids."""

    answer: str
    answer_positions: range  # with the token that ends the answer
    explanation: list[Piece] | None = None
    box_positions: Sequence[int] = ()  # each box's first coordinate

    def as_result(self) -> dict[str, Any]:
        pieces = self.explanation or []
        return {
            "answer": self.answer,
            "explanation": None if self.explanation is None else format_notation(pieces),
            "regions": [{"label": p.label, "box": list(p.box)} for p in pieces if isinstance(p, Region)],
        }


class Template:
    """Builds prompts and targets, and parses output from ids, so that typed text is never taken for structure."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, frame: Frame, num_bins: int, order: str, use_box_labels: bool
    ) -> None:
        self.frame = frame
        self.tokenizer = tokenizer
        self.num_bins = num_bins
        self.order = order
        self.use_box_labels = use_box_labels
        self.marker_id = len(tokenizer) - num_bins - 1
        self.coordinate_id = self.marker_id + 1
        self.eos_id: int = tokenizer.eos_token_id
        self._known: dict[str, list[int]] = {}
        self.phrases = {
            name: self._encode_words(frame.before_output * name.endswith("opening") + text)
            for name, text in PHRASES.items()
        }

    def token_settings(self) -> dict[str, Any]:
        """The ids that generation needs to hold its output to this template, as `MSGeNConfig` arguments."""
        words = self.tokenizer.batch_decode([[index] for index in range(self.marker_id)])
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return {
            "vocab_size": len(self.tokenizer),
            "bos_token_id": self.tokenizer.bos_token_id,
            "pad_token_id": self.tokenizer.pad_token_id,
            "eos_token_id": self.eos_id,
            "decoder_start_token_id": self.frame.decoder_start,
            "template_token_ids": {**self.phrases, "direct_prompt": self.frame.direct_ending},
            "special_token_ids": sorted(index for index in special if index < self.marker_id),
            "blank_token_ids": [index for index, word in enumerate(words) if not word.strip()],
        }

    def encode_prompt(self, question: str, size: Size, direct: bool) -> list[int]:
        ids = self._encode_grounded(check_text(question, "question"), size, self.frame.before_question)
        return [*self.frame.start, *ids, *(self.frame.direct_ending if direct else self.frame.ending)]

    def encode_answer(self, answer: str) -> list[int]:
        return self._encode_words(" " + check_text(answer, "answer"))

    def encode_start(self, explanation: str, size: Size) -> list[int]:
        """The start of an output, for the model to continue. A full stop closes the explanation."""
        if self.order != "beta":
            raise ValueError(
                "a model of order alpha answers before it explains, so no explanation can change its answer"
            )
        is_closed = check_text(explanation, "explanation").endswith(".")
        ids = self._encode_grounded(check_text(bare_explanation(explanation), "explanation"), size)
        self._refuse_separator(ids)
        opening, separator = self._joints()
        return [*opening, *ids, *(separator if is_closed else ())]

    def encode_target(self, answer: str, explanation: str | None, size: Size) -> list[int]:
        answer_ids = self.encode_answer(answer)
        if explanation is None:
            if self.order == "alpha":
                self._refuse_separator(answer_ids)
            return [*self.phrases["answer_opening"], *answer_ids, self.eos_id]
        explanation_ids = self._encode_grounded(check_text(explanation, "explanation"), size)
        first, second = (explanation_ids, answer_ids) if self.order == "beta" else (answer_ids, explanation_ids)
        opening, separator = self._joints()
        self._refuse_separator(first)
        return [*opening, *first, *separator, *second, self.eos_id]

    def decode_target(self, ids: list[int], size: Size) -> Output:
        """Parse `ids`, which start at the template's first token and may be padded after the end token."""
        if self.eos_id not in ids:
            raise ValueError(f"the output was stopped before its end: {self._decode_words(ids)!r}")
        ids = ids[: ids.index(self.eos_id)]
        opening, separator = self._joints()
        split = self._find_separator(ids) if ids[: len(opening)] == opening else None
        if split is None:
            opening = self.phrases["answer_opening"]
            if ids[: len(opening)] != opening:
                raise ValueError(f"the output does not follow the {self.order} template: {self._decode_words(ids)!r}")
            return self._decode_answer(ids, range(len(opening), len(ids)))
        first, second = range(len(opening), split), range(split + len(separator), len(ids))
        explanation, answer = (first, second) if self.order == "beta" else (second, first)
        output = self._decode_answer(ids, answer)
        output.explanation, output.box_positions = self._decode_grounded(ids, explanation, size)
        return output

    def decode_start(self, ids: list[int], size: Size, direct: bool) -> Output | None:
        """Parse an output that is still being written, as far as its words and boxes are whole."""
        if self.eos_id in ids:
            return self.decode_target(ids, size)
        end = len(ids) - sum(token >= self.coordinate_id for token in ids) % 4
        added = [position for position in range(end) if ids[position] >= self.marker_id]
        if added and ids[added[-1]] == self.marker_id:
            end = added[-1]
        elif end == len(ids):  # the last word may go on
            first = added[-1] + 1 if added else 0
            starts = (at for at in range(end - 1, first, -1) if self._decode_words([ids[at]])[:1].isspace())
            end = next(starts, first)
        opening, separator = (self.phrases["answer_opening"], []) if direct else self._joints()
        if end <= len(opening):
            return None
        ids = ids[:end]
        if separator and self._find_separator(ids) is None:
            begun = max(count for count in range(len(separator)) if ids[end - count :] == separator[:count])
            ids += separator[begun:]
        return self.decode_target([*ids, self.eos_id], size)

    def _joints(self) -> tuple[list[int], list[int]]:
        first, second = ("explanation", "answer") if self.order == "beta" else ("answer", "explanation")
        return self.phrases[f"{first}_opening"], self.phrases[f"{second}_separator"]

    def _find_separator(self, ids: list[int]) -> int | None:
        """Where the separator first stands outside a label."""
        _, separator = self._joints()
        in_label = False
        for position, token in enumerate(ids):
            if token >= self.marker_id:
                in_label = token == self.marker_id
            elif not in_label and ids[position : position + len(separator)] == separator:
                return position
        return None

    def _refuse_separator(self, ids: list[int]) -> None:
        if self._find_separator(ids) is not None:
            text, separator = self._decode_words(ids).strip(), self._decode_words(self._joints()[1])
            raise ValueError(f"{text!r} contains the template's separator {separator!r}")

    def _encode_words(self, text: str) -> list[int]:
        # Labels, answers and the words between boxes recur, and the tokenizer takes long for so little.
        if (ids := self._known.get(text)) is None:
            if len(self._known) >= MAX_KNOWN:
                self._known.clear()
            ids = self._known[text] = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return list(ids)

    def _decode_words(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _encode_grounded(self, text: str, size: Size, words: str = " ") -> list[int]:
        ids: list[int] = []
        for piece in parse_notation(text):
            if isinstance(piece, str):
                words += piece
                continue
            # The marker goes before the label's leading space, so the label keeps its usual tokens.
            ids += self._encode_words(words.removesuffix(" "))
            if self.use_box_labels:
                if not piece.label:
                    raise ValueError(f"the box {piece.box} has no label; only use_box_labels=False does without")
                ids += [self.marker_id, *self._encode_words(" " * words.endswith(" ") + piece.label)]
            ids += [self.coordinate_id + index for index in box_to_bins(piece.box, size, self.num_bins)]
            words = ""
        return ids + self._encode_words(words)

    def _decode_answer(self, ids: list[int], span: range) -> Output:
        if max(ids[span.start : span.stop], default=0) >= self.marker_id:
            raise ValueError(f"the output does not follow the {self.order} template: {self._decode_words(ids)!r}")
        return Output(self._decode_words(ids[span.start : span.stop]).strip(), range(span.start, span.stop + 1))

    def _decode_grounded(self, ids: list[int], span: range, size: Size) -> tuple[list[Piece], list[int]]:
        coordinates = [position for position in span if ids[position] >= self.coordinate_id]
        positions = coordinates[::4]
        if coordinates != [position + corner for position in positions for corner in range(4)]:
            raise ValueError(f"the output has a box without four coordinates: {self._decode_words(ids)!r}")
        pieces: list[Piece] = []
        start = span.start
        for position in positions:
            run = ids[start:position]
            marker = run.index(self.marker_id) if self.marker_id in run else len(run)
            words, label = self._decode_words(run[:marker]), self._decode_words(run[marker + 1 :])
            if not label or label[0].isspace():
                words += " "
            bins = [token - self.coordinate_id for token in ids[position : position + 4]]
            box = bins_to_box(bins, size, self.num_bins)
            pieces += [words if pieces else words.lstrip(), Region(label.strip(), box)]
            start = position + 4
        words = self._decode_words(ids[start : span.stop]).rstrip()
        pieces.append(words if pieces else words.lstrip())
        return pieces, positions
