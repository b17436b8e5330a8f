"""Phase one's tasks, as questions with fixed wording. So their records train, predict and score like any others."""

import re

from processing_msgen import Box, Region, format_notation

CAPTION = "Describe the photo."
LOCATED = "here"
TASKS = ("answer", "caption", "locate")


def task_question(task: str, text: str | None) -> str | None:
    """What the model is asked. `text` is the question, nothing, or the phrase to locate."""
    if task not in TASKS:
        raise ValueError(f"task must be one of {TASKS}, not {task!r}")
    if task == "caption":
        if text not in (None, CAPTION):
            raise ValueError("the caption task takes no question")
        return CAPTION
    if task == "answer" or not isinstance(text, str) or not text.strip():
        return text
    return f'Where is "{format_notation([text.strip()])}"?'


def locating(phrase: str, box: Box) -> dict[str, str | None]:
    """The text of a record that teaches where `phrase` is."""
    explanation = format_notation([Region(phrase, box)])
    return {"question": task_question("locate", phrase), "answer": LOCATED, "explanation": explanation}


def task_of(question: str, answers: list[str] | None = None) -> str:
    """A record's answers tell a phrase from a question that happens to be worded alike."""
    if question == CAPTION:
        return "caption"
    return (
        "locate" if answers in (None, [LOCATED]) and re.fullmatch(r'Where is ".+"\?', question, re.DOTALL) else "answer"
    )
