"""Time our scores beside pycocoevalcap's, on as many explanations as GQA's validation set has."""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from msgen.metrics import Placeholders, score_predictions
from msgen.metrics.text import Corpus, bleu
from msgen.metrics.tokens import tokenize
from processing_msgen import parse_notation

WORDS = [f"word{index}" for index in range(1500)]


def explanation(rng: random.Random, noise: random.Random, errors: float) -> str:
    """One to three boxes, with one to four words after each. `noise` changes that share of both."""
    parts = []
    for _ in range(rng.randint(1, 3)):
        x, y = (rng.randrange(300) + 80 * (noise.random() < errors) for _ in range(2))
        parts.append(f"[thing]({x}, {y}, {x + 100}, {y + 100})")
        for _ in range(rng.randint(1, 4)):
            word = WORDS[int(len(WORDS) ** rng.random()) - 1]  # Zipf's law
            parts.append(noise.choice(WORDS) if noise.random() < errors else word)
    return " ".join(parts)


def timed(name: str, work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    scores = work()
    print(f"{name:<48}{(seconds := time.perf_counter() - start):6.1f} s  ", *(f"{score:.8f}" for score in scores))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=132_062)
    rows, noise = range(parser.parse_args().count), random.Random(-1)
    predictions, records = (
        [{"image": i // 13, "answer": "a", "explanation": explanation(random.Random(i), noise, errors)} for i in rows]
        for errors in (0.2, 0.0)
    )
    pairs = [
        Placeholders()(parse_notation(str(ours["explanation"])), [parse_notation(str(theirs["explanation"]))])
        for ours, theirs in zip(predictions, records, strict=True)
    ]
    wanted = {row: [" ".join(tokenize(texts[0]))] for row, (_, texts) in enumerate(pairs)}
    given = {row: [" ".join(tokenize(text))] for row, (text, _) in enumerate(pairs)}

    def stock() -> list[float]:
        bleu4 = Bleu(4).compute_score(wanted, given, verbose=0)[0][3]
        return [bleu4, *(scorer().compute_score(wanted, given)[0] for scorer in (Rouge, Cider))]

    def three() -> list[Any]:
        corpus = Corpus([tokenize(text) for text, _ in pairs], [[tokenize(texts[0])] for _, texts in pairs])
        return [bleu(corpus.bleu_counts().sum(0)), corpus.rouge_l().mean(), corpus.cider().mean()]

    def everything() -> list[float]:
        scores = score_predictions(predictions, records, java=())
        return [scores[name] / 100 for name in ("bleu4", "rouge_l", "cider")]

    baseline = timed("pycocoevalcap, from tokens", stock)
    for name, work in (("the three scores, from text", three), ("all scores, with matching and intervals", everything)):
        print(f"{'':<48}{baseline / timed(name, work):6.1f} times as fast")


if __name__ == "__main__":
    main()
