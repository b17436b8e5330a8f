"""BLEU-4, ROUGE-L and CIDEr-D as pycocoevalcap defines them, over a whole corpus at once."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from rapidfuzz.distance import LCSseq
from scipy.sparse import csr_array

ORDERS = 4
ROUGE_BETA = 1.2
CIDER_SIGMA = 6.0

type Tokens = Sequence[str]


class Corpus:
    """Predictions, each with one or more references. Every method gives a row for each prediction."""

    def __init__(self, predictions: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> None:
        numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        self.sentences = [[numbers[token] for token in text] for text in itertools.chain(predictions, *references)]
        self.size, self.counts = len(predictions), np.array([len(group) for group in references])
        self.owners = np.repeat(np.arange(self.size), self.counts)  # of each reference
        self.firsts = self.counts.cumsum() - self.counts
        lengths = np.array([len(sentence) for sentence in self.sentences])
        self.lengths, self.reference_lengths = lengths[: self.size], lengths[self.size :]
        self.grams = [(table[: self.size], table[self.size :]) for table in self._tables(lengths, len(numbers))]

    def bleu_counts(self) -> np.ndarray:
        """For `bleu`: the matched n-grams and all n-grams of each order, the length, and the closest reference's."""
        matched = []
        for ours, theirs in self.grams:
            most = theirs[self.firsts]
            for index in range(1, self.counts.max()):
                most = most.maximum(theirs[self.firsts + np.minimum(index, self.counts - 1)])
            matched.append(ours.minimum(most).sum(1))
        gaps = np.abs(self.reference_lengths - self.lengths[self.owners])
        closest = self.reference_lengths[np.lexsort((self.reference_lengths, gaps, self.owners))[self.firsts]]
        totals = [(self.lengths - order).clip(min=0) for order in range(ORDERS)]
        return np.column_stack([*matched, *totals, self.lengths, closest])

    def rouge_l(self) -> np.ndarray:
        pairs = zip(self.owners.tolist(), self.sentences[self.size :], strict=True)
        common = np.array([LCSseq.similarity(self.sentences[owner], reference) for owner, reference in pairs])
        precision = np.maximum.reduceat(_ratio(common, self.lengths[self.owners]), self.firsts)
        recall = np.maximum.reduceat(_ratio(common, self.reference_lengths), self.firsts)
        return _ratio((1 + ROUGE_BETA**2) * precision * recall, recall + ROUGE_BETA**2 * precision)

    def cider(self) -> np.ndarray:
        """N-grams are weighted by how few of these references hold them, so scores on two corpora do not compare."""
        groups = csr_array((np.ones(len(self.owners)), (self.owners, np.arange(len(self.owners)))))
        similarity = np.zeros(len(self.owners))
        for ours, theirs in self.grams:
            weights = np.log(self.size / ((groups @ theirs) > 0).sum(0).clip(min=1))
            ours, theirs = (ours * weights).tocsr()[self.owners], (theirs * weights).tocsr()
            norms = np.sqrt((ours * ours).sum(1) * (theirs * theirs).sum(1))
            similarity += _ratio((ours.minimum(theirs) * theirs).sum(1), norms)
        gaps = self.lengths[self.owners].clip(min=1) - self.reference_lengths.clip(min=1)
        return 10 * (groups @ (similarity * np.exp(-(gaps**2) / (2 * CIDER_SIGMA**2)))) / ORDERS / self.counts

    def _tables(self, lengths: np.ndarray, vocabulary: int) -> Iterator[csr_array]:
        """For each order, how often each sentence holds each n-gram."""
        tokens = np.fromiter(itertools.chain.from_iterable(self.sentences), np.int64)
        rows, ends = np.repeat(np.arange(len(lengths)), lengths), np.repeat(lengths.cumsum(), lengths)
        starts, grams = np.arange(len(tokens)), np.zeros_like(tokens)
        for order in range(ORDERS):
            fits = starts + order < ends[starts]
            starts = starts[fits]
            distinct, grams = np.unique(grams[fits] * vocabulary + tokens[starts + order], return_inverse=True)
            yield csr_array((np.ones(len(grams)), (rows[starts], grams)), (len(lengths), max(1, len(distinct))))


def bleu(counts: np.ndarray) -> np.ndarray:
    """From sums of `Corpus.bleu_counts`, (..., 10). The small terms are pycocoevalcap's."""
    precisions = (counts[..., :ORDERS] + 1e-15) / (counts[..., ORDERS : 2 * ORDERS] + 1e-9)
    brevity = np.minimum(0, 1 - (counts[..., -1] + 1e-9) / (counts[..., -2] + 1e-15))
    return np.exp(np.log(precisions).mean(-1) + brevity)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)
