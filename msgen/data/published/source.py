"""What every reader is given."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..records import Record
from ..streaming import reading


@dataclass
class Source:
    """One or more files of a data set, or its Hub id, and the files that they need.

    A reader's records may also have `split`, their makers' own, and `size`, the (height, width) for their boxes.

    Attributes:
        images: The photos' folder. Photos that a Hub data set holds are written there.
        questions: For GQA-REX, GQA's questions. For VQA v2's annotations, its questions, if they are not beside them.
        scene_graphs: For GQA-REX.
        boxes: For converted GQA-REX, the folder of the detector's arrays, or `grounding_annotation.json`.
        config: The name of a Hub data set's configuration.
        unbalanced: Keep the GQA questions that are not in the balanced set.
        notes: Counts what was left out, by its reason.
    """

    paths: list[Path]
    images: Path | None = None
    questions: Path | None = None
    scene_graphs: Path | None = None
    boxes: Path | None = None
    config: str | None = None
    unbalanced: bool = False
    notes: Counter[str] = field(default_factory=Counter)

    def needs(self, name: str, purpose: str) -> Path:
        if (path := getattr(self, name)) is None:
            raise ValueError(f"{purpose} needs --{name}")
        return Path(path)

    def leave_out(self, what: str, reason: str) -> None:
        self.notes[f"{what} left out ({reason})"] += 1


def converted(
    path: Path, entries: Iterable[tuple[Any, Any]], convert: Callable[[str, Any], Iterable[Record]]
) -> Iterator[Record]:
    """The records of each entry. An error names the entry."""
    for key, entry in entries:
        with reading(f"{path}, entry {key}"):
            records = list(convert(str(key), entry))
        yield from records
