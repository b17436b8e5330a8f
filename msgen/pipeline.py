"""The `explained-vqa` pipeline. Importing this registers the task with `transformers.pipeline`."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, GenerationConfig, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from modeling_msgen.hub_msgen import publish
from processing_msgen import MSGeNProcessor, load_photo

from .building import check_pair
from .checkpoints import DEFAULT, load_checkpoint
from .tasks import CAPTION, task_question

TASK = "explained-vqa"
GENERATION_OPTIONS = {*vars(GenerationConfig()), "generation_config", "logits_processor", "stopping_criteria"}


class ExplainedVQAPipeline(Pipeline):
    """Answers questions about photos, and explains each answer in words and boxes.

    Scores are the model's own probabilities, whatever the decoding method. They are not calibrated.
    """

    processor: MSGeNProcessor
    _load_processor: Any = True
    _load_image_processor: Any = False
    _load_feature_extractor: Any = False
    _load_tokenizer: Any = False

    def __init__(self, model: Any, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        check_pair(model.config, self.processor)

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

    def preprocess(self, example: Any, direct: bool = False, task: str = "answer") -> dict[str, torch.Tensor]:  # type: ignore[override]
        example = example if isinstance(example, Mapping) else {"image": example}
        if example.get("image") is None or (question := task_question(task, example.get("question"))) is None:
            raise ValueError("each input needs an image and a question")
        if direct and task == "locate":
            raise ValueError("a direct answer has no box, so it cannot locate")
        photo = load_photo(example["image"])
        inputs = self.processor(
            images=photo, text=[question], direct=direct or question == CAPTION, return_tensors="pt"
        )
        return {**inputs, "size": torch.tensor([[photo.height, photo.width]])}

    def _forward(self, inputs: dict[str, Any], **options: Any) -> dict[str, Any]:  # type: ignore[override]
        model: Any = self.model
        encoded = model.encoder(inputs["input_ids"], inputs["pixel_values"], inputs["attention_mask"])
        output = model.generate(input_ids=inputs["input_ids"], encoder_outputs=encoded, **options)
        sequences = getattr(output, "sequences", output)
        # One more pass, over the finished output, gives probabilities that the search has not reshaped.
        ids = sequences[:, :-1]
        unfinished = (ids == model.config.eos_token_id).cumsum(1) <= (ids[:, :1] == model.config.eos_token_id)
        logits = model(encoder_outputs=encoded, decoder_input_ids=ids, decoder_attention_mask=unfinished).logits
        # Read here, so that the logits never leave the device.
        results = self.processor.post_process_explanations(sequences, inputs["size"], logits)
        each = len(results) // len(inputs["size"])
        # Pipeline unbatches a list by taking an item, and does not when it runs one input at a time.
        return {"results": [tuple(results[start : start + each]) for start in range(0, len(results), each)]}

    def postprocess(self, outputs: dict[str, Any]) -> Any:  # type: ignore[override]
        results = outputs["results"][0] if isinstance(outputs["results"], list) else outputs["results"]
        return results[0] if len(results) == 1 else list(results)


def load(
    model: str | os.PathLike[str] = DEFAULT,
    device: Any = None,
    dtype: Any = None,
    revision: str = "main",
    base: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> ExplainedVQAPipeline:
    """The pipeline for the default, a folder or a Hub id. It runs the installed code, never the checkpoint's copy.

    An adapter is merged. `base` says where its base or donor is, if not where it was in training.
    """
    network, processor = load_checkpoint(model, dtype=dtype, revision=revision, base=base)
    return ExplainedVQAPipeline(network, processor=processor, task=TASK, device=device, **kwargs)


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
