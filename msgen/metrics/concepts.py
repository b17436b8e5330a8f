"""The recall of visual concepts in explanations (the paper's Table 3)."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

type Concepts = Mapping[str, list[tuple[str, str]]]  # for each question's id, its words and their categories


def read_concepts(folder: Path) -> Concepts:
    """From GQA-REX's `attribute_eval_list.json` and `attr2cat.json`."""
    words, categories = (json.loads((folder / f"{n}.json").read_bytes()) for n in ("attribute_eval_list", "attr2cat"))
    if unknown := {word for group in words.values() for word in group} - set(categories):
        raise ValueError(f"{folder / 'attr2cat.json'} has no category for {', '.join(sorted(unknown)[:10])}")
    return {key: [(word, categories[word]) for word in group] for key, group in words.items()}


def recalled(text: str, concepts: list[tuple[str, str]]) -> Iterator[tuple[str, str, bool]]:
    """Each concept's rule, category and outcome. By REX's rule, which is Table 3's, "laptop is" recalls "top"."""
    text = " ".join(text.lower().split())
    for word, category in concepts:
        yield "concept_recall", category, f"{word} " in text or f" {word}" in text
        yield "whole_word_concept_recall", category, re.search(rf"\b{re.escape(word)}\b", text) is not None
