"""The `explained-vqa` pipeline. Importing this registers the task with `transformers.pipeline`."""

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, GenerationConfig, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from modeling_msgen.generation_msgen import generation_setting
from modeling_msgen.hub_msgen import publish
from processing_msgen import MSGeNProcessor, PhotoInput, check_text

from .answering import Question, Wishes, answer
from .answering.audit import audit
from .answering.closed import checked_candidates
from .answering.watching import Stream
from .building import check_pair
from .calibration import CALIBRATION_FILE, Calibration
from .checkpoints import DEFAULT, load_checkpoint, locate
from .data.records import first_reference
from .photos import PhotoReader
from .running import Optimize, Runner
from .tasks import CAPTION, task_of, task_question

TASK = "explained-vqa"
QUESTION_OPTIONS = ("direct", "task", "explanation", "candidates")
WISHES = tuple(field.name for field in dataclasses.fields(Wishes))
GENERATION_OPTIONS = {*vars(GenerationConfig()), "generation_config", "logits_processor", "stopping_criteria"}
# Of questions that share a tree of states, by whether it is on a CPU. Attention over a tree grows with its square.
TREE_SIZE = {True: 32, False: 128}


class ExplainedVQAPipeline(Pipeline):
    """Answers questions about photos, and explains each answer in words and boxes.

    A score that is marked `calibrated` is the chance of being right. Any other is the model's own probability.
    """

    processor: MSGeNProcessor
    _load_processor: Any = True
    _load_image_processor: Any = False
    _load_feature_extractor: Any = False
    _load_tokenizer: Any = False

    def __init__(
        self, model: Any, optimize: Optimize = True, calibration: Calibration | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model, **kwargs)
        check_pair(model.config, self.processor)
        self.calibration = calibration or Calibration.of_checkpoint(
            model.name_or_path, getattr(model.config, "_commit_hash", None)
        )
        self.runner = Runner(optimize)
        self._read_photo = PhotoReader(self.processor.image_processor, may_draft=optimize is True)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Save an ordinary checkpoint. The inherited method would leave the processor out."""
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)
        if self.calibration.for_model(self.model).fits:
            self.calibration.write(os.path.join(save_directory, CALIBRATION_FILE))

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:
        """Upload that checkpoint, with the options of the model's `push_to_hub`."""
        model: Any = self.model
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return publish(folder, repo_id, model.config, **kwargs)

    def __call__(self, image: Any = None, question: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """
        Args:
            image: A path, bytes, a Pillow image or an array, or a list of them. Without `question`: a dictionary with
                `image` and `question`, or a list, generator or data set of those.
            question: One question, or a list. It may point: `"What is [this](40, 60, 200, 310)?"`.
            task: `"caption"` describes the photo, as the `answer`. `"locate"` takes a phrase as the question, and gives
                its box as the first of the `regions`.
            direct: The answer alone.
            explanation: One for the model to continue and answer from; a full stop closes it. With a list of questions,
                also a list. `True` takes each input's own `explanation`.
            candidates: The answers to choose from. `True` takes each input's own `candidates`.
            audit: Add the evidence test.
            min_score: Below it, `answer` is `None` and the model's guess is under `withheld`.
            stream: Called with a question's number and its result so far, at each new word or whole box.
            trace: Add the Selector's probability at each step and the Pointer's attention for each box.
            evidence: Add the numbers that fitted scores are computed from.
            kwargs: `batch_size`, and the options of `generate`.

        Returns:
            For each question, a dictionary of `answer`, `score`, `calibrated`, `explanation` and `regions`; or a list
            of them, if `num_return_sequences` is above one. Boxes are in pixels of the upright photo.
        """
        inputs = image
        if question is not None:
            columns = {"image": image, "question": question}
            if isinstance(kwargs.get("explanation"), list | tuple):
                columns["explanation"], kwargs["explanation"] = kwargs["explanation"], True
            inputs = _rows(columns)
        elif isinstance(image, Iterable) and not isinstance(
            image, Mapping | list | str | bytes | np.ndarray | torch.Tensor
        ):
            inputs = (item for item in image)  # the only other kind of iterable that Pipeline batches
        return [] if isinstance(inputs, list) and not inputs else super().__call__(inputs, **kwargs)

    @torch.no_grad()
    def audit(self, image: PhotoInput, question: str, result: Mapping[str, Any]) -> dict[str, Any]:
        """The evidence test of a result that is already there, as `audit=True` would have added it."""
        asked = Question(self._read_photo(image), question, is_direct=True)
        with self.runner.reading(self.model) as read:
            return audit(
                read, self.processor.template, asked, {**result, "answer": result["answer"] or result["withheld"]}
            )

    def _sanitize_parameters(
        self, generate_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if unknown := sorted(set(kwargs) - {*QUESTION_OPTIONS, *WISHES, *GENERATION_OPTIONS}):
            raise TypeError(f"the pipeline has no option {', '.join(unknown)}")
        if kwargs.get("stream") is not None:
            kwargs["stream"] = Stream(kwargs["stream"])
        given = {name: value for name in QUESTION_OPTIONS if (value := kwargs.pop(name, None)) is not None}
        return given, {**(generate_kwargs or {}), **kwargs}, {}

    def preprocess(  # type: ignore[override]
        self, example: Any, direct: bool = False, task: str = "answer", explanation: Any = None, candidates: Any = None
    ) -> dict[str, Question]:
        example = example if isinstance(example, Mapping) else {"image": example}
        if example.get("image") is None or (text := task_question(task, example.get("question"))) is None:
            raise ValueError("each input needs an image and a question")
        if direct and task == "locate":
            raise ValueError("a direct answer has no box, so it cannot locate")
        is_direct = direct or text == CAPTION or self.processor.direct_task
        explanation = first_reference(example, "explanation") if explanation is True else explanation or None
        if is_direct and explanation is not None:
            raise ValueError("a direct answer has no explanation to continue")
        if candidates is not None:
            candidates = checked_candidates(example.get("candidates") if candidates is True else candidates)
        check_text(text, "question")
        photo = self._read_photo(example["image"])
        return {"question": Question(photo, text, is_direct, task_of(text), explanation, candidates)}

    def sampling(self, options: dict[str, Any]) -> dict[str, Any] | None:
        """How a call with these options samples, if it does."""
        given = {**self._forward_params, **options}
        configs = (given.get("generation_config"), self.model.generation_config)
        found = {name: generation_setting(name, given, *configs) for name in ("do_sample", "temperature", "top_p")}
        return found if found["do_sample"] else None

    def _forward(self, inputs: dict[str, Any], **options: Any) -> dict[str, Any]:  # type: ignore[override]
        questions = inputs["question"] if isinstance(inputs["question"], list) else [inputs["question"]]
        wishes = Wishes(**{name: options.pop(name) for name in WISHES if name in options})
        has_tree = self.runner.optimize and self.model.config.vlm_config is not None
        size = TREE_SIZE[self.device.type == "cpu"] if has_tree else len(questions)
        is_alike = self.calibration.sampling == self.sampling(options)
        calibration, results = self.calibration.for_model(self.model) if is_alike else Calibration(), []
        for part in itertools.batched(questions, size, strict=False):
            with self.runner.reading(self.model) as read:
                results += answer(read, self.processor, part, calibration, wishes, options)
        # Pipeline unbatches a list by taking an item, and does not when it runs one input at a time.
        return {"results": list(map(tuple, results))}

    def postprocess(self, outputs: dict[str, Any]) -> Any:  # type: ignore[override]
        results = outputs["results"][0] if isinstance(outputs["results"], list) else outputs["results"]
        return results[0] if len(results) == 1 else list(results)


def load(
    model: str | os.PathLike[str] = DEFAULT,
    device: Any = None,
    dtype: Any = None,
    revision: str = "main",
    base: str | os.PathLike[str] | None = None,
    optimize: Optimize = True,
    calibration: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> ExplainedVQAPipeline:
    """The pipeline for the default, a folder or a Hub id. It runs the installed code, never the checkpoint's copy.

    An adapter is merged. `base` says where its base or donor is, if not where it was in training.
    `optimize` is the tuned path: all of it, only its `"lossless"` steps, or none. `.model` is the same in each case.
    `calibration` is a file from `msgen calibrate --output`, in place of the checkpoint's own fitted scores.
    """
    network, processor = load_checkpoint(model, dtype=dtype, revision=revision, base=base)
    fitted = (
        Calibration.of_checkpoint(locate(model), revision) if calibration is None else Calibration.read(calibration)
    )
    if calibration is not None and not fitted.for_model(network).fits:
        raise ValueError(f"the scores in {calibration} were fitted to other weights than those of {model}")
    return ExplainedVQAPipeline(network, optimize, fitted, processor=processor, task=TASK, device=device, **kwargs)


def _rows(columns: dict[str, Any]) -> dict[str, Any] | list[dict[str, Any]]:
    """A value that is no list serves every row."""
    lengths = {name: len(value) for name, value in columns.items() if isinstance(value, list | tuple)}
    if not lengths:
        return columns
    if len(set(lengths.values())) > 1:
        raise ValueError("got " + " but ".join(f"{length} {name}s" for name, length in lengths.items()))
    rows = range(max(lengths.values()))
    return [{name: value[row] if name in lengths else value for name, value in columns.items()} for row in rows]


PIPELINE_REGISTRY.register_pipeline(TASK, ExplainedVQAPipeline, pt_model=AutoModel, type="multimodal")
