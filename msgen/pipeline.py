"""The `explained-vqa` pipeline. Importing this registers the task with `transformers.pipeline`."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, GenerationConfig, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from modeling_msgen.hub_msgen import publish
from processing_msgen import MSGeNProcessor

from .answering import Question, answer
from .building import check_pair
from .checkpoints import DEFAULT, load_checkpoint
from .photos import PhotoReader
from .running import Optimize, Runner
from .tasks import CAPTION, task_question

TASK = "explained-vqa"
GENERATION_OPTIONS = {*vars(GenerationConfig()), "generation_config", "logits_processor", "stopping_criteria"}
# Of questions that share a tree of states, by whether it is on a CPU. Attention over a tree grows with its square.
TREE_SIZE = {True: 32, False: 128}


class ExplainedVQAPipeline(Pipeline):
    """Answers questions about photos, and explains each answer in words and boxes.

    Scores are the model's own probabilities, whatever the decoding method. They are not calibrated.
    """

    processor: MSGeNProcessor
    _load_processor: Any = True
    _load_image_processor: Any = False
    _load_feature_extractor: Any = False
    _load_tokenizer: Any = False

    def __init__(self, model: Any, optimize: Optimize = True, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        check_pair(model.config, self.processor)
        self.runner = Runner(optimize)
        self._read_photo = PhotoReader(self.processor.image_processor, may_draft=optimize is True)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Save an ordinary checkpoint. The inherited method would leave the processor out."""
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)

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
            question: One question, or a list.
            task: `"caption"` describes the photo, as the `answer`. `"locate"` takes a phrase as the question, and gives
                its box as the first of the `regions`.
            kwargs: `batch_size`; `direct=True` for the answer alone; and the options of `generate`.

        Returns:
            For each question, a dictionary of `answer`, `score`, `explanation` and `regions`; or a list of them, if
            `num_return_sequences` is above one. Boxes are in pixels of the upright photo.
        """
        inputs = image
        if question is not None:
            inputs = _pair(image, question)
        elif isinstance(image, Iterable) and not isinstance(
            image, Mapping | list | str | bytes | np.ndarray | torch.Tensor
        ):
            inputs = (item for item in image)  # the only other kind of iterable that Pipeline batches
        return [] if isinstance(inputs, list) and not inputs else super().__call__(inputs, **kwargs)

    def _sanitize_parameters(
        self,
        direct: bool | None = None,
        task: str | None = None,
        generate_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if unknown := sorted(set(kwargs) - GENERATION_OPTIONS):
            raise TypeError(f"the pipeline has no option {', '.join(unknown)}")
        given = {name: value for name, value in (("direct", direct), ("task", task)) if value is not None}
        return given, {**(generate_kwargs or {}), **kwargs}, {}

    def preprocess(self, example: Any, direct: bool = False, task: str = "answer") -> dict[str, Question]:  # type: ignore[override]
        example = example if isinstance(example, Mapping) else {"image": example}
        if example.get("image") is None or (text := task_question(task, example.get("question"))) is None:
            raise ValueError("each input needs an image and a question")
        if direct and task == "locate":
            raise ValueError("a direct answer has no box, so it cannot locate")
        is_direct = direct or text == CAPTION or self.processor.direct_task
        return {"question": Question(self._read_photo(example["image"]), text, is_direct)}

    def _forward(self, inputs: dict[str, Any], **options: Any) -> dict[str, Any]:  # type: ignore[override]
        questions = inputs["question"] if isinstance(inputs["question"], list) else [inputs["question"]]
        has_tree = self.runner.optimize and self.model.config.vlm_config is not None
        results = []
        for part in itertools.batched(
            questions, TREE_SIZE[self.device.type == "cpu"] if has_tree else len(questions), strict=False
        ):
            with self.runner.reading(self.model) as read:
                results += answer(read, self.processor, part, options)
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
    **kwargs: Any,
) -> ExplainedVQAPipeline:
    """The pipeline for the default, a folder or a Hub id. It runs the installed code, never the checkpoint's copy.

    An adapter is merged. `base` says where its base or donor is, if not where it was in training.
    `optimize` is the tuned path: all of it, only its `"lossless"` steps, or none. `.model` is the same in each case.
    """
    network, processor = load_checkpoint(model, dtype=dtype, revision=revision, base=base)
    return ExplainedVQAPipeline(network, optimize, processor=processor, task=TASK, device=device, **kwargs)


def _pair(image: Any, question: Any) -> dict[str, Any] | list[dict[str, Any]]:
    lengths = {len(value) for value in (image, question) if isinstance(value, list | tuple)}
    if not lengths:
        return {"image": image, "question": question}
    if len(lengths) > 1:
        raise ValueError(f"got {len(image)} images but {len(question)} questions")
    (length,) = lengths
    columns = (value if isinstance(value, list | tuple) else [value] * length for value in (image, question))
    return [{"image": photo, "question": text} for photo, text in zip(*columns, strict=True)]


PIPELINE_REGISTRY.register_pipeline(TASK, ExplainedVQAPipeline, pt_model=AutoModel, type="multimodal")
