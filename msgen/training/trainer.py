"""What MSGeN adds to `Seq2SeqTrainer`: scores for answers and boxes, two learning rates, and a careful push."""

import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import EarlyStoppingCallback, EvalPrediction, Seq2SeqTrainer, Trainer, TrainerCallback
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import HubStrategy

from modeling_msgen.hub_msgen import publish
from processing_msgen import MSGeNProcessor

from ..adapters import BOX_MODULES, NEW_MODULES, publish_adapter
from ..building import check_pair
from ..calibration import CALIBRATION_FILE
from ..metrics.scoring import SCORES, score_predictions
from .batching import MSGeNCollator

CARD_METRICS = ("accuracy", "matched_iou", "loss")
PROMPT = ("input_ids", "attention_mask")
CRITERIA = ("cider", "accuracy", "box_accuracy")


class CarefulTrainer(Trainer):
    """Stops before a gradient that is not finite, and finishes a checkpoint only when every process has saved."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.args.fp16:  # there, loss scaling overflows on purpose and skips the step
            self.add_callback(StopOnNonFiniteGradient())

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # the state file, which marks a checkpoint as whole, comes next


class MSGeNTrainer(Seq2SeqTrainer, CarefulTrainer):
    """Takes data sets of records, and an `MSGeNProcessor` as `processing_class`.

    With `predict_with_generate`, evaluation reports the scores of `msgen evaluate` that need no Java, and `criterion`,
    for choosing a checkpoint: the first of `CRITERIA` that the data has.
    """

    args: Any
    model: Any

    def __init__(self, model: Any, args: Any, *, processing_class: MSGeNProcessor, **kwargs: Any) -> None:
        if args.label_smoothing_factor:
            raise ValueError("label_smoothing_factor would drop the Selector's loss; set the config's label_smoothing")
        if args.hub_strategy not in (HubStrategy.END, HubStrategy.EVERY_SAVE):
            raise ValueError("checkpoints are never pushed, since they hold local paths; leave hub_strategy out")
        check_pair(model.config, processing_class)
        args.hub_strategy = HubStrategy.END  # every other one uploads the whole output folder
        args.hub_private_repo = args.hub_private_repo is not False
        args.remove_unused_columns = False  # the collator reads them
        if args.ddp_find_unused_parameters is None:  # none is, whatever the batch holds
            args.ddp_find_unused_parameters = False
        kwargs.setdefault("data_collator", MSGeNCollator(processing_class))
        super().__init__(model, args, processing_class=processing_class, **kwargs)
        self.processor = processing_class
        if patience := getattr(args, "early_stopping_patience", None):
            self.add_callback(EarlyStoppingCallback(patience))
        if self.compute_metrics is None and self.args.predict_with_generate:
            self.compute_metrics = self._score

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        rate = getattr(self.args, "new_parameters_learning_rate", None)
        if self.optimizer is not None or rate is None:
            return super().create_optimizer(*args, **kwargs)
        optimizer = super().create_optimizer(*args, **kwargs)
        trained = BOX_MODULES if getattr(self.args, "pointer_epochs", 0) else ()
        parts = ["relative_bias", *(f"{name}." for name in NEW_MODULES if name not in trained)]
        new = {value for name, value in self.model.named_parameters() if any(part in name for part in parts)}
        for group in list(optimizer.param_groups):
            moved = [value for value in group["params"] if value in new]
            group["params"] = [value for value in group["params"] if value not in new]
            optimizer.add_param_group({**group, "params": moved, "lr": rate})
        return optimizer

    def push_to_hub(self, commit_message: str | None = "End of training", **options: Any) -> Any:  # type: ignore[override]
        """Upload the model, saved afresh, and its fitted scores, but nothing else that lies in the output folder.

        Takes the options of the model's `push_to_hub`, and `data`: a line for the card.
        """
        args = self.args
        last: Any = next((entry for entry in reversed(self.state.log_history) if "eval_loss" in entry), {})
        options = {
            "repo_id": args.hub_model_id or Path(args.output_dir).absolute().name,
            "config": self.model.config,
            "metrics": {name: last[f"eval_{name}"] for name in CARD_METRICS if f"eval_{name}" in last},
            **{"private": args.hub_private_repo, "token": args.hub_token, "revision": args.hub_revision},
            **{"commit_message": commit_message, **options},
        }
        with tempfile.TemporaryDirectory() as folder:
            self.save_model(folder, _internal_call=True)  # under FSDP, every process takes part
            if not self.is_world_process_zero():
                return None
            Path(folder, TRAINING_ARGS_NAME).unlink()  # a pickle, with paths and the token
            if (fitted := Path(args.output_dir, CALIBRATION_FILE)).exists():
                shutil.copy(fitted, folder)
            return (publish_adapter if hasattr(self.model, "peft_config") else publish)(Path(folder), **options)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        # Generation reads the word tables only when some row needs them, so processes could not gather them in step.
        for table in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
            if isinstance(table, FSDPModule):
                table.set_reshard_after_forward(False)
                table.unshard()
        # Accelerate wraps only the outermost forward, which generate() goes around.
        with self.accelerator.autocast():
            prompts = {name: inputs.pop(f"asked_{name}") for name in PROMPT if f"asked_{name}" in inputs}
            output = super().prediction_step(model, {**inputs, **prompts}, prediction_loss_only, *args, **kwargs)
            return (super().prediction_step(model, inputs, True)[0], *output[1:]) if prompts else output

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        drops, self.args.dataloader_drop_last = self.args.dataloader_drop_last, False  # that is for training
        collator = self.data_collator
        if getattr(self.args, "eval_explained", False):
            self.data_collator = functools.partial(_with_prompts, collator)
        try:
            return super().get_eval_dataloader(*args, **kwargs)
        finally:
            self.args.dataloader_drop_last, self.data_collator = drops, collator

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._records = dataloader.dataset
        # Seq2SeqTrainer's would keep the examples that were repeated to fill the processes' last batches.
        self.gather_function = self.accelerator.gather_for_metrics
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _score(self, prediction: EvalPrediction) -> dict[str, float]:
        records = list(self._records)
        outputs = self.processor.post_process_explanations(
            prediction.predictions, MSGeNCollator(self.processor).sizes(records)
        )
        scores = score_predictions(outputs, records, by=(), java=(), resamples=0)
        found = {name: scores[name] for name in SCORES if scores[name] is not None}
        criterion = next((name for name in CRITERIA if name in found), None)
        return found if criterion is None else {**found, "criterion": found[criterion]}


def _with_prompts(collator: Any, records: list[Any]) -> dict[str, torch.Tensor]:
    """The loss keeps the prompts that fit its labels, and generation gets those that ask for an explanation."""
    prompts = collator.encode_text(records, with_labels=False)
    return {**collator(records), **{f"asked_{name}": prompts[name] for name in PROMPT}}


class StopOnNonFiniteGradient(TrainerCallback):
    """A finite loss can still give one, and a single step with it ruins the weights."""

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        gradients = [value.grad for value in kwargs["model"].parameters() if value.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise FloatingPointError(
                f"the gradient of step {state.global_step + 1} is not finite; "
                "start from the last checkpoint, as --model_name_or_path, with a lower learning rate or without --bf16"
            )
