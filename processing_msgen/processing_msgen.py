"""MSGeNProcessor: photos and text in, answers and pixel boxes out."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from .boxes_msgen import Size
from .image_processing_msgen import MSGeNImageProcessor, PhotoInput, is_sideways, load_photo, turn_upright
from .prompts_msgen import chat_frame, plain_frame
from .template_msgen import MARKER_TOKEN, Output, Template

IGNORE_INDEX = -100
# A coordinate counts towards a box's score when it is within this share of the box's side.
EDGE_TOLERANCE = 0.1


class MSGeNProcessor(ProcessorMixin):
    """Prepares inputs and labels for `MSGeNForExplainedVQA`, and reads its output.

    Args:
        image_processor: Resizes and normalises photos.
        tokenizer: A BPE tokenizer. The label marker and `<loc_0>` ... are added to it if it lacks them.
        num_bins: The number of coordinate tokens.
        order: `"beta"` explains and then answers; `"alpha"` answers first.
        use_box_labels: `False` leaves labels out of the targets (the paper's "w/o cls").
        direct_task: `True` asks for the answer alone in every prompt.
        tile_size, image_seq_len: For the vision-language trunk, the side of a tile and the tokens that it takes.
    """

    image_processor: MSGeNImageProcessor
    tokenizer: PreTrainedTokenizerBase

    def __init__(
        self,
        image_processor: MSGeNImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        num_bins: int = 1000,
        order: str = "beta",
        use_box_labels: bool = True,
        direct_task: bool = False,
        tile_size: int | None = None,
        image_seq_len: int | None = None,
        **kwargs: Any,
    ) -> None:
        if order not in ("alpha", "beta"):
            raise ValueError(f"order must be 'alpha' or 'beta', not {order!r}")
        added = [MARKER_TOKEN, *(f"<loc_{index}>" for index in range(num_bins))]
        tokenizer.add_tokens(added, special_tokens=True)
        if tokenizer.convert_tokens_to_ids(added) != list(range(len(tokenizer) - len(added), len(tokenizer))):
            raise ValueError(f"{MARKER_TOKEN} and the {num_bins} coordinate tokens must be the tokenizer's last ids")
        self.num_bins = num_bins
        self.order = order
        self.use_box_labels = use_box_labels
        self.direct_task = direct_task
        self.tile_size = tile_size
        self.image_seq_len = image_seq_len
        if tile_size is None or image_seq_len is None:
            frame = plain_frame(tokenizer)
        else:
            frame = chat_frame(tokenizer, image_processor.size["height"] // tile_size, image_seq_len)
        self.template = Template(tokenizer, frame, num_bins, order, use_box_labels)
        super().__init__(image_processor, tokenizer, **kwargs)

    def config_settings(self) -> dict[str, Any]:
        """The `MSGeNConfig` arguments that must agree with this processor."""
        return {
            "image_size": self.image_processor.size["height"],
            "num_bins": self.num_bins,
            "order": self.order,
            "use_box_labels": self.use_box_labels,
            "direct_task": self.direct_task,
            **self.template.token_settings(),
        }

    def __call__(
        self,
        images: PhotoInput | Sequence[PhotoInput],
        text: str | Sequence[str],
        answer: str | Sequence[str] | None = None,
        explanation: str | Sequence[str | None] | None = None,
        direct: bool = False,
        padding: bool | str = True,
        return_tensors: str | None = None,
    ) -> BatchFeature:
        """Encode one example, or lists of them.

        Args:
            images: Paths, bytes, Pillow images or arrays. A single photo serves every question. A Pillow image that
                EXIF lays on its side is turned upright in place, so that its size is the one for `target_sizes`.
            text: The questions.
            answer: If given, the result has `labels`.
            explanation: In the notation `[label](x1, y1, x2, y2)`. An answer without one trains the direct task.
            direct: Ask for the answer alone.
            padding: Whether to pad to the longest example.
            return_tensors: `"pt"` or `"np"`.
        """
        for image in _as_list(images):
            if isinstance(image, Image.Image) and is_sideways(image):
                turn_upright(image)
        photos = [load_photo(image) for image in _as_list(images)]
        pixel_values = self.image_processor(photos)["pixel_values"]
        sizes = [(photo.height, photo.width) for photo in photos]
        if len(photos) == 1:
            pixel_values, sizes = pixel_values * len(_as_list(text)), sizes * len(_as_list(text))
        data = self.encode_text(sizes, text, answer, explanation, direct, padding)
        return BatchFeature({**data, "pixel_values": pixel_values}, tensor_type=return_tensors)

    def encode_text(
        self,
        sizes: Sequence[Size],
        text: str | Sequence[str],
        answer: str | Sequence[str] | None = None,
        explanation: str | Sequence[str | None] | None = None,
        direct: bool = False,
        padding: bool | str = True,
    ) -> dict[str, list[list[int]]]:
        """What a call returns but `pixel_values`, given the (height, width) of each question's photo."""
        if padding not in (True, False, "longest"):
            raise ValueError(f"padding must be True, False or 'longest', not {padding!r}")
        if answer is None and explanation is not None:
            raise ValueError("an explanation needs its answer")
        questions = _as_list(text)
        answers: list[Any] = [None] * len(questions) if answer is None else _as_list(answer)
        explanations = [None] * len(questions) if explanation is None else _as_list(explanation)
        for name, values in (("photos", sizes), ("answers", answers), ("explanations", explanations)):
            if len(values) != len(questions):
                raise ValueError(f"got {len(questions)} questions but {len(values)} {name}")

        prompts, targets = [], []
        for question, size, reply, reason in zip(questions, sizes, answers, explanations, strict=True):
            is_direct = direct or self.direct_task or (answer is not None and reason is None)
            prompts.append(self.template.encode_prompt(question, size, is_direct))
            if answer is not None:
                targets.append(self.template.encode_target(reply, None if is_direct else reason, size))

        rows = {
            "input_ids": (prompts, self.tokenizer.pad_token_id),
            "attention_mask": ([[1] * len(prompt) for prompt in prompts], 0),
            "labels": (targets, IGNORE_INDEX),
        }
        return {name: _pad(ids, value) if padding else ids for name, (ids, value) in rows.items() if ids}

    def post_process_explanations(
        self, sequences: Any, target_sizes: Sequence[Size] | torch.Tensor, logits: torch.Tensor | None = None
    ) -> list[dict[str, Any]]:
        """Turn the output of `generate` into dictionaries of `answer`, `explanation` and `regions`.

        Args:
            sequences: Token ids, (batch * num_return_sequences, length), or the output object that holds them.
            target_sizes: The (height, width) of each upright photo.
            logits: The model's logits for `decoder_input_ids=sequences[:, :-1]`. With them, the answer and each
                region get a `score`: the model's own probability, which is not calibrated.
        """
        rows = [torch.as_tensor(row).tolist() for row in getattr(sequences, "sequences", sequences)]
        sizes = torch.as_tensor(target_sizes).tolist()
        if not sizes or not all(isinstance(size, list) and len(size) == 2 for size in sizes) or len(rows) % len(sizes):
            raise ValueError(f"target_sizes needs one (height, width) for each photo; got {sizes} for {len(rows)} rows")
        results = []
        for index, row in enumerate(rows):
            ids = row[1:]  # without the decoder's start token, so positions match the logits
            output = self.template.decode_target(ids, sizes[index * len(sizes) // len(rows)])
            result = output.as_result()
            if logits is not None:
                self._add_scores(result, output, ids, logits[index])
            results.append(result)
        return results

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> str:
        """As for any processor, but a new repository is private unless `private=False`."""
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)

    def save_pretrained(self, save_directory: Any, push_to_hub: bool = False, **kwargs: Any) -> Any:
        if push_to_hub:
            kwargs["private"] = kwargs.get("private") is not False
        return super().save_pretrained(save_directory, push_to_hub, **kwargs)

    def _add_scores(self, result: dict[str, Any], output: Output, ids: list[int], logits: torch.Tensor) -> None:
        span = slice(output.answer_positions.start, output.answer_positions.stop)
        result["score"] = logits[span].float().softmax(-1)[range(len(ids[span])), ids[span]].prod().item()
        for region, position in zip(result["regions"], output.box_positions, strict=True):
            region["score"] = self.edge_probabilities(ids, logits, position).mean().item()

    def edge_probabilities(self, ids: list[int], logits: torch.Tensor, position: int) -> torch.Tensor:
        """For the box that starts at `position`, the probability that each edge lies near where it was put, (4,)."""
        first = self.template.coordinate_id
        bins = torch.tensor(ids[position : position + 4], device=logits.device) - first
        tolerance = EDGE_TOLERANCE * (bins[2:] - bins[:2]).repeat(2)
        near = (torch.arange(self.num_bins, device=logits.device) - bins[:, None]).abs() <= tolerance[:, None]
        return (logits[position : position + 4, first:].float().softmax(-1) * near).sum(-1)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _pad(rows: list[list[int]], value: int) -> list[list[int]]:
    length = max(map(len, rows))
    return [row + [value] * (length - len(row)) for row in rows]


MSGeNProcessor.register_for_auto_class("AutoProcessor")
