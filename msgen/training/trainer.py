"""What MSGeN adds to `Seq2SeqTrainer`: scores for answers and boxes, two learning rates, and a gradient check."""

import statistics
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, Seq2SeqTrainer, TrainerCallback

from processing_msgen import MSGeNProcessor

from ..building import check_pair
from ..data.records import references
from ..metrics import is_correct, matched_iou
from .batching import MSGeNCollator

# Parts that no donor provides.
NEW_PARAMETERS = (
    *("vision.projections.", "vision.positions.", "vision.fine_positions.", "embed_added.", "relative_bias"),
    *("selector.", "speaker.", "pointer.", "marker_head.", "coordinate_head."),
)
BOX_PARAMETERS = ("vision.neck.", "proposer.")  # new too, unless epochs of their own came first


class MSGeNTrainer(Seq2SeqTrainer):
    """Takes data sets of records, and an `MSGeNProcessor` as `processing_class`.

    With `predict_with_generate`, evaluation reports `accuracy` and `matched_iou`, both times 100.
    """

    args: Any
    model: Any

    def __init__(self, model: Any, args: Any, *, processing_class: MSGeNProcessor, **kwargs: Any) -> None:
        kwargs.setdefault("data_collator", MSGeNCollator(processing_class))
        super().__init__(model, args, processing_class=processing_class, **kwargs)
        if self.args.label_smoothing_factor:
            raise ValueError("label_smoothing_factor would drop the Selector's loss; set the config's label_smoothing")
        check_pair(model.config, processing_class)
        self.processor = processing_class
        self.args.remove_unused_columns = False  # the collator reads them
        if self.compute_metrics is None and self.args.predict_with_generate:
            self.compute_metrics = self._score
        if not self.args.fp16:  # there, loss scaling overflows on purpose and skips the step
            self.add_callback(StopOnNonFiniteGradient())

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        rate = getattr(self.args, "new_parameters_learning_rate", None)
        if self.optimizer is not None or rate is None:
            return super().create_optimizer(*args, **kwargs)
        optimizer = super().create_optimizer(*args, **kwargs)
        parts = NEW_PARAMETERS + (() if getattr(self.args, "pointer_epochs", 0) else BOX_PARAMETERS)
        new = {value for name, value in self.model.named_parameters() if any(part in name for part in parts)}
        for group in list(optimizer.param_groups):
            moved = [value for value in group["params"] if value in new]
            group["params"] = [value for value in group["params"] if value not in new]
            optimizer.add_param_group({**group, "params": moved, "lr": rate})
        return optimizer

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save and hasattr(self.model, "peft_config"):  # PEFT saves the adapter alone
            self.model.config.save_pretrained(output_dir or self.args.output_dir)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        # Accelerate wraps only the outermost forward, which generate() goes around.
        with self.accelerator.autocast():
            return super().prediction_step(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._records = dataloader.dataset
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _score(self, prediction: EvalPrediction) -> dict[str, float]:
        # IoU does not change when an axis is stretched, so boxes are compared in bins and no photo is needed.
        sizes = [(self.processor.num_bins, self.processor.num_bins)]
        targets = np.pad(prediction.label_ids, ((0, 0), (1, 0)))  # in place of the decoder's start token
        outputs = self.processor.post_process_explanations(prediction.predictions, sizes)
        wanted = self.processor.post_process_explanations(targets, sizes)
        correct = [
            is_correct(output["answer"], references(record, "answer"))
            for output, record in zip(outputs, self._records, strict=True)
        ]
        overlaps = [
            matched_iou(*([region["box"] for region in side["regions"]] for side in (output, reference)))
            for output, reference in zip(outputs, wanted, strict=True)
            if reference["regions"]
        ]
        scores: dict[str, list[Any]] = {"accuracy": correct, "matched_iou": overlaps}
        return {name: 100 * statistics.fmean(values) for name, values in scores.items() if values}


class StopOnNonFiniteGradient(TrainerCallback):
    """A finite loss can still give one, and a single step with it ruins the weights."""

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        gradients = [value.grad for value in kwargs["model"].parameters() if value.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise FloatingPointError(
                f"the gradient of step {state.global_step + 1} is not finite; "
                "resume from the last checkpoint with a lower learning rate, or without --bf16"
            )
