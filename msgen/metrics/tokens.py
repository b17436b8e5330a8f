"""The tokens that pycocoevalcap gets from Stanford's PTB tokenizer, without Java."""

import re

_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_CLITIC = r"(?:n't|'(?:s|m|d|re|ve|ll))(?!\w)"
_TOKEN = re.compile(
    rf"""
      (?:[a-z]\.){{2,}}(?!\w) | (?:mrs?|ms|dr|st|jr|mt|vs|etc|inc|co|ave|rd|ft)\.(?!\w)  # abbreviations keep their stop
    | \d+(?:[.,:]\d+)+(?:-\w+)* | \.\d+
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b)
    | \w+?(?=n't(?!\w)) | {_CLITIC} | 'n' | '\d\ds
    | <\w+> | [@\#][a-z]\w*
    | (?:[odl]'(?=\w\w))? \w+ (?:[-/]\w+ | [.!?][a-z]+)*
    | [!?]{{2,}}
    | [^\w\s.,:;!?'"`\-–—…“”‘]  # the rest of the punctuation is dropped
    """,
    re.VERBOSE,
)


def tokenize(text: str) -> list[str]:
    return [_BRACKETS.get(token, token) for token in _TOKEN.findall(text.lower().replace("’", "'"))]
