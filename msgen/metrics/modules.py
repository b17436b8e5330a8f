"""The scores as `evaluate.Metric` classes. Each prediction is a text, and each reference a text or a list of texts."""

from collections.abc import Collection, Sequence
from typing import Any

import evaluate
from datasets import Features, List, Value

from .java import JAVA_SCORES
from .placeholders import Placeholders
from .scoring import BOX_SCORES, TEXT_SCORES, score_predictions


class _Scores(evaluate.Metric):
    field: str
    keys: Sequence[str]

    def _info(self) -> evaluate.MetricInfo:
        text = Value("string")
        features = [Features(predictions=text, references=kind) for kind in (List(text), text)]
        return evaluate.MetricInfo(description=str(self.__doc__), citation="", features=features)

    def _compute(self, predictions: list[str], references: list[Any]) -> dict[str, Any]:
        return self._scored(predictions, references, java=())

    def _scored(self, predictions: list[str], references: list[Any], **options: Any) -> dict[str, Any]:
        sides = [[{self.field: value} for value in side] for side in (predictions, references)]
        scores = score_predictions(sides[0], sides[1], resamples=0, **options)
        missing = {name: reason for name, reason in scores["missing"].items() if name in self.keys}
        return {name: scores[name] for name in self.keys} | ({"missing": missing} if missing else {})


class Accuracy(_Scores):
    """Exact match of answers, times 100; VQA v2's soft accuracy where there are ten references."""

    field, keys = "answer", ("accuracy",)


class Grounding(_Scores):
    """Union IoU and matched IoU of explanations in the notation, times 100."""

    field, keys = "explanation", BOX_SCORES[:2]


class TextScores(_Scores):
    """BLEU-4, METEOR, ROUGE-L, CIDEr and SPICE of explanations or captions, times 100.

    `compute` also takes the arguments of `Placeholders`, and `java`: which of METEOR and SPICE to try.
    """

    field, keys = "explanation", TEXT_SCORES

    def _compute(
        self, predictions: list[str], references: list[Any], java: Collection[str] = JAVA_SCORES, **rule: Any
    ) -> dict[str, Any]:
        return self._scored(predictions, references, java=java, placeholders=Placeholders(**rule))
