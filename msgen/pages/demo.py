"""A page for trying a model. It serves this machine only, and keeps each visitor's result in their own session."""

import functools
import hashlib
import io
import json
import queue
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from processing_msgen import check_text, load_photo, photo_size
from processing_msgen.template_msgen import bare_explanation

from ..pipeline import ExplainedVQAPipeline
from .figures import TEMPLATES, Picture, data_address, figure, jpeg

PICTURE_SIDE = 900
SAMPLE = Path(__file__).with_name("coffee.jpg")
SAMPLE_QUESTIONS = ("What is next to the cup?", "Is there a dog?", "What is [this](325, 65, 425, 327)?")
PARTS: Any = TEMPLATES.get_template("parts.html").module


class Turn(NamedTuple):
    """What a visitor last asked. The inputs may have changed since."""

    photo: str
    question: str
    result: dict[str, Any]


class Demo:
    """The page's actions. Each yields the figure, the panel below it, the two editable fields and the turn."""

    def __init__(self, vqa: ExplainedVQAPipeline, **options: Any) -> None:
        self.vqa, self.options = vqa, options
        self.config: Any = vqa.model.config

    def ask(self, photo: str | None, question: str, explanation: str | None = None) -> Iterator[tuple[Any, ...]]:
        try:
            if not photo or not question.strip():
                raise ValueError("Choose a photo and type a question.")
            picture = Picture.of(photo, PICTURE_SIDE)
            yield PARTS.figure(figure(picture, {})), "", gr.skip(), gr.skip(), None
            for result in self._results(photo, question, explanation):
                yield PARTS.figure(figure(picture, result)), gr.skip(), gr.skip(), gr.skip(), None
        except (OSError, ValueError) as error:
            yield gr.skip(), PARTS.problem(error), gr.skip(), gr.skip(), gr.skip()
            return
        turn = Turn(photo, question, result)
        yield gr.skip(), PARTS.scores(result), result["explanation"] or "", result["answer"], turn

    def ask_again(self, turn: Turn | None, explanation: str) -> Iterator[tuple[Any, ...]]:
        if turn is None:
            yield gr.skip(), PARTS.problem("Ask a question first."), gr.skip(), gr.skip(), None
            return
        for *shown, new in self.ask(turn.photo, turn.question, explanation):
            yield *shown, new if isinstance(new, Turn) else turn  # a slip in the notation must not lose the turn

    def audit(self, turn: Turn) -> str:
        return PARTS.audit(self.vqa.audit(turn.photo, turn.question, turn.result))

    def attention(self, turn: Turn) -> str:
        if not (maps := turn.result.get("trace", {}).get("attention")):
            raise ValueError("There is no box that the Pointer attended to.")
        picture, labels = Picture.of(turn.photo, PICTURE_SIDE // 2), (r["label"] for r in turn.result["regions"])
        return PARTS.attention(list(zip(labels, map(picture.lit, maps), strict=True)))

    def record(self, turn: Turn, explanation: str, answer: str) -> str:
        """A link to the edited example, with an upright copy of the photo that has no EXIF data."""
        text: dict[str, Any] = {
            "answer": check_text(answer, "answer"),
            "explanation": bare_explanation(explanation) or None,
        }
        self.vqa.processor.encode_text([photo_size(turn.photo)], turn.question, **text)  # as training would read it
        photo = jpeg(load_photo(turn.photo), quality=95)
        name = f"{hashlib.sha256(photo).hexdigest()[:12]}.jpg"
        line = json.dumps({"image": name, "question": turn.question, **text}, ensure_ascii=False) + "\n"
        stem = f"record-{hashlib.sha256(line.encode()).hexdigest()[:12]}"
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(f"{stem}.jsonl", line)
            archive.writestr(name, photo)
        return PARTS.download(f"{stem}.zip", data_address(buffer.getvalue(), "application/zip"))

    def _results(self, photo: str, question: str, explanation: str | None) -> Iterator[dict[str, Any]]:
        """The result so far, and at last the whole."""
        partial: queue.SimpleQueue[Any] = queue.SimpleQueue()
        options = {**self.options, "explanation": explanation, "trace": self.config.use_pointer}
        if (options.get("num_beams") or self.vqa.model.generation_config.num_beams or 1) == 1:
            options["stream"] = lambda _, result: partial.put(result)
        with ThreadPoolExecutor(1) as pool:
            whole = pool.submit(self.vqa, photo, question, **options)
            whole.add_done_callback(lambda _: partial.put(None))
            yield from iter(partial.get, None)
        yield whole.result()


def build(vqa: ExplainedVQAPipeline, **options: Any) -> gr.Blocks:
    demo = Demo(vqa, **options)
    can_edit = demo.config.order == "beta" and not demo.config.direct_task
    with gr.Blocks(title="MSGeN", analytics_enabled=False, delete_cache=(3600, 86400)) as page:
        gr.HTML(PARTS.heading())
        turn = gr.State()
        with gr.Row():
            with gr.Column(scale=2):
                # Without a mode the file arrives as it is, and is turned upright like any other.
                photo = gr.Image(
                    label="Photo", type="filepath", image_mode=None, sources=["upload", "clipboard"], height=300
                )
                question = gr.Textbox(label="Question", max_lines=1)
                ask = gr.Button("Ask", variant="primary")
                examples = gr.Examples(
                    [[str(SAMPLE), text] for text in SAMPLE_QUESTIONS], [photo, question], cache_examples=False
                )
            with gr.Column(scale=3):
                shown = gr.HTML(elem_id="figure")
                hint = (
                    "Correct it, or leave it unfinished. A full stop closes it."
                    if can_edit
                    else "This model answers before it explains, so an edit cannot change its answer."
                )
                explanation = gr.Textbox(label="Explanation", info=hint)
                answer = gr.Textbox(label="Answer", info="For the training record.")
                with gr.Row():
                    again = gr.Button("Ask again", interactive=can_edit)
                    audit, attention, record = map(gr.Button, ("Evidence test", "Attention map", "Training record"))
                panel = gr.HTML(elem_id="panel")

        outputs: Any = [shown, panel, explanation, answer, turn]
        quiet: Any = {"show_progress": "minimal", "api_visibility": "private"}
        gr.on([ask.click, question.submit], demo.ask, [photo, question], outputs, **quiet)
        examples.load_input_event.then(demo.ask, [photo, question], outputs, **quiet)
        again.click(demo.ask_again, [turn, explanation], outputs, **quiet)
        audit.click(_in_panel(demo.audit), turn, panel, **quiet)
        attention.click(_in_panel(demo.attention), turn, panel, **quiet)
        record.click(_in_panel(demo.record), [turn, explanation, answer], panel, **quiet)
    return page.queue(default_concurrency_limit=4)


def serve(vqa: ExplainedVQAPipeline, port: int | None = None, blocks: bool = True, **options: Any) -> gr.Blocks:
    """Each setting is given here, or Gradio would take it from the environment."""
    page = build(vqa, **options)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # no web fonts
    page.launch(
        server_name="127.0.0.1",
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        footer_links=[],
        theme=theme.set(block_info_text_color="*body_text_color"),
        css=TEMPLATES.get_template("style.css").render(),
        prevent_thread_lock=not blocks,
    )
    return page


def _in_panel(action: Any) -> Any:
    """Gradio's own error messages would be read as HTML."""

    @functools.wraps(action)
    def run(turn: Turn | None, *fields: str) -> str:
        try:
            return PARTS.problem("Ask a question first.") if turn is None else action(turn, *fields)
        except (OSError, ValueError) as error:
            return PARTS.problem(error)

    return run
