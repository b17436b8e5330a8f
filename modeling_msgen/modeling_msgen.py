"""MSGeNForExplainedVQA: the five parts of the paper's figure 3, wired together."""

import importlib
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, EncoderDecoderCache, GenerationConfig, GenerationMixin
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithCrossAttentions, Seq2SeqLMOutput
from transformers.utils import can_return_tuple

from .attention_msgen import ATTENTION
from .configuration_msgen import MSGeNConfig
from .coordinates_msgen import MSGeNCoordinateHead, smooth_bins
from .encoder_msgen import MSGeNEncoder, MSGeNEncoderOutput
from .generation_msgen import DEFAULT_MAX_LENGTH, MSGeNLogitsProcessor, generation_setting
from .heads_msgen import Pointing
from .hub_msgen import publish
from .loss_msgen import IGNORE_INDEX, msgen_loss
from .parts_msgen import make_part, record_parts
from .pretrained_msgen import MSGeNPreTrainedModel
from .proposals_msgen import BoxRequests, MSGeNBoxProposer, Proposals, find_requests
from .reasoner_msgen import MSGeNMemory, MSGeNReasoner
from .stamp_msgen import STAMP_KEY, MSGeNStampHolder, refuse_other_base
from .vlm_encoder_msgen import MSGeNVLMEncoder
from .vlm_reasoner_msgen import MSGeNVLMReasoner

AUTO_CLASSES = ("AutoModel", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText")
LAYERS = {True: ("MSGeNFusionLayer", "MSGeNReasonerLayer"), False: ("LlamaDecoderLayer",)}  # by `is_paper_trunk`
# Transformers renamed the cache between 5.17 and 5.27.
CACHE_FIELD = "cache" if "cache" in Seq2SeqLMOutput.__dataclass_fields__ else "past_key_values"


@dataclass
class MSGeNOutput(Seq2SeqLMOutput):
    """
    Attributes:
        selector_logits: s′ of equation 3, (batch, length). Positive means the Speaker.
        pointer_scores: The scores of equation 6 before the softmax, (batch, length, patches).
    """

    selector_logits: torch.Tensor | None = None
    pointer_scores: torch.Tensor | None = None


class MSGeNForExplainedVQA(MSGeNPreTrainedModel, GenerationMixin):
    """Answers a question about a photo and explains the answer in words and boxes."""

    _tied_weights_keys = {"lm_head.weight": "encoder.embed_tokens.weight"}

    def __init__(self, config: MSGeNConfig) -> None:
        config.validate()  # from_pretrained() applies its overrides after the config has checked itself
        is_paper_trunk = config.vlm_config is None
        if not is_paper_trunk and config._attn_implementation is None:
            config._attn_implementation = ATTENTION
        super().__init__(config)
        self.encoder = MSGeNEncoder(config) if is_paper_trunk else MSGeNVLMEncoder(config)
        self.decoder = MSGeNReasoner(config) if is_paper_trunk else MSGeNVLMReasoner(config)
        self.selector = make_part(config, "selector") if config.use_pointer else None
        self.speaker = make_part(config, "speaker")
        self.pointer = make_part(config, "pointer") if config.use_pointer else None
        self.proposer = MSGeNBoxProposer(config) if config.use_pointer and config.use_box_proposals else None
        # Together, the shared output layer of equation 8.
        self.lm_head = nn.Linear(config.d_model, config.marker_token_id, bias=is_paper_trunk)
        self.marker_head = nn.Linear(config.d_model, 1)
        self.coordinate_head = MSGeNCoordinateHead(config)
        self.stamp: Any = MSGeNStampHolder()
        self.register_load_state_dict_pre_hook(refuse_other_base)
        self.generation_config.max_length = DEFAULT_MAX_LENGTH  # or Seq2SeqTrainer writes 20 into it
        self.post_init()
        # FSDP gathers each of these when it is called, so every process must call it equally often, and use none of its
        # weights otherwise. The vision tower's layers, which run once for each distinct photo, would not do.
        self._no_split_modules = [type(self.encoder.vision).__name__, *LAYERS[is_paper_trunk]]

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        decoder_input_ids: torch.Tensor | None = None,
        decoder_attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        encoder_outputs: MSGeNEncoderOutput | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool | None = None,
        decoder_memory: MSGeNMemory | None = None,
        decoder_selector: MSGeNLogitsProcessor | None = None,
        num_items_in_batch: torch.Tensor | int | None = None,
        vision_features: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> MSGeNOutput:
        """
        Args:
            input_ids, pixel_values, attention_mask, labels: As `MSGeNProcessor` returns them.
            decoder_input_ids: The start token and the output so far. Made from `labels` if left out.
            encoder_outputs: The result of `self.encoder`, in place of the question and the photo. Each of its
                rows may serve several consecutive rows of `decoder_input_ids`.
            cache, past_key_values: The Reasoner's self-attention cache, under either name.
            use_cache: Start a cache if none is given.
            decoder_memory: `encoder_outputs`, with what several calls on them can share.
            decoder_selector: Passed by `generate`.
            num_items_in_batch: The loss's divisor under gradient accumulation.
            vision_features: On the vision-language trunk, `self.encoder.vision.extract(pixel_values)` in their place.
        """
        names = ("output_attentions", "output_hidden_states")
        recorded: dict[str, Any] = {name: kwargs[name] for name in names if name in kwargs}
        recorded["return_dict"] = True
        memory = decoder_memory or MSGeNMemory(
            encoder_outputs
            or self.encoder(input_ids, pixel_values, attention_mask, vision_features=vision_features, **recorded)
        )
        if decoder_input_ids is None:
            if labels is None:
                raise ValueError("pass labels or decoder_input_ids, or call generate()")
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
            if decoder_attention_mask is None and self.config.vlm_config is not None:  # that trunk can skip padding
                decoder_attention_mask = (labels != IGNORE_INDEX).flip(1).cummax(1).values.flip(1)
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache and not self.training:
            cache = DynamicCache(config=self.config)
        is_continued = cache is not None and cache.get_seq_length() > 0
        if self.proposer is not None and is_continued and decoder_selector is None:
            raise ValueError("box proposals read the whole output: pass it without a filled cache, or call generate()")
        reasoned = self._reason(decoder_input_ids, decoder_attention_mask, memory, cache, decoder_selector, recorded)

        states, encoded = reasoned.last_hidden_state, memory.encoded
        if decoder_selector is None:
            logits, selector_logits, pointing, proposals = self._all_logits(states, encoded, decoder_input_ids, labels)
        else:
            logits = self._next_logits(states, encoded, decoder_selector)[:, None]
            selector_logits = pointing = proposals = None
        loss = None
        if labels is not None:
            loss = msgen_loss(self.config, labels, logits, selector_logits, pointing, proposals, num_items_in_batch)
        outputs: dict[str, Any] = {
            "loss": loss,
            "logits": logits,
            CACHE_FIELD: cache,
            "decoder_hidden_states": reasoned.hidden_states,
            "decoder_attentions": reasoned.attentions,
            "cross_attentions": reasoned.cross_attentions,
            "encoder_last_hidden_state": memory.encoded.last_hidden_state,
            "encoder_hidden_states": memory.encoded.hidden_states,
            "encoder_attentions": memory.encoded.attentions,
        }
        pointer_scores = None if pointing is None else pointing.scores
        return MSGeNOutput(**outputs, selector_logits=selector_logits, pointer_scores=pointer_scores)

    def _reason(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor | None,
        memory: MSGeNMemory,
        cache: Cache | None,
        step: MSGeNLogitsProcessor | None,
        recorded: dict[str, Any],
    ) -> Any:
        """Equation 2. In generation it is put off until some row needs a state."""
        if step is not None:
            is_recorded = recorded.get("output_attentions") or recorded.get("output_hidden_states")
            is_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
            is_static = cache is not None and cache.is_compileable  # its mask is made for one token
            if (unread := step.unread(ids.shape[1], may_wait=not (is_recorded or is_sharded or is_static))) is None:
                return BaseModelOutputWithCrossAttentions()
            ids = unread
        if memory.lookup is None:
            cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
            return self.decoder(self.encoder.embed(ids), memory, mask, cache, **recorded)
        if step is not None:
            ids, mask = step.ids, step.needs_states[:, None].expand_as(step.ids)
        wanted = torch.ones_like(ids) if mask is None else mask
        return BaseModelOutputWithCrossAttentions(memory.lookup(ids, wanted.bool(), step is not None))

    def _all_logits(
        self, states: torch.Tensor, encoded: MSGeNEncoderOutput, ids: torch.Tensor, labels: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None, Pointing | None, Proposals | None]:
        """Equation 8 at every position: the heads are mixed in training, and one is taken otherwise."""
        features = self.speaker(states)
        if self.selector is None or self.pointer is None:
            return torch.cat([self._word_logits(features), self.coordinate_head(features)], dim=-1), None, None, None
        selector_logits, pi = self.selector(states)
        pointing = self.pointer(states, encoded.patch_features)
        prior, proposals = pointing.prior, None
        if self.proposer is not None:  # too costly for every position
            steps = pi < 0.5 if labels is None else labels >= self.config.coordinate_token_id
            requests = find_requests(self.config, ids, steps, self.encoder.embed)
            proposals = self._propose(requests, pointing.features[requests.rows, requests.starts], encoded, ids)
            proposed = proposals.logits(requests.bins, self.config.num_bins)[requests.step_box, requests.step_edge]
            prior = proposed.new_zeros(*steps.shape, self.config.num_bins).index_put((steps,), proposed)
        pi = pi[..., None]
        features = pi * features + (1 - pi) * pointing.features
        coordinates = self.coordinate_head(features) + (1 - pi) * prior
        return torch.cat([self._word_logits(features), coordinates], dim=-1), selector_logits, pointing, proposals

    def _next_logits(self, recent: Any, encoded: MSGeNEncoderOutput, step: MSGeNLogitsProcessor) -> torch.Tensor:
        """Equation 8 for one step of `generate`, running only the heads that some row needs.

        `recent` holds the latest states, (rows, steps, d), of at least the rows in `step.needs_states`.
        """
        speak, point = step.options
        if self.selector is not None and (speak & point).any():
            speak, point = step.choose(self.selector(recent[:, -1])[0])
        first = self.config.coordinate_token_id
        logits = torch.zeros(len(speak), self.config.vocab_size, device=speak.device)
        if speak.any():
            features = self.speaker(recent[speak, -1])
            logits[speak, : first - 1] = self.lm_head(features).float()
            logits[speak, first - 1 : first] = self.marker_head(features).float()
        if point.any():
            bins = self._next_bins(recent, encoded, step, point).float()
            share = self.config.coordinate_smoothing
            logits[point, first:] = smooth_bins(bins, share) if share else bins
        return step.constrain(logits)

    def _next_bins(self, recent: Any, encoded: Any, step: MSGeNLogitsProcessor, point: torch.Tensor) -> torch.Tensor:
        if self.pointer is None:
            return self.coordinate_head(self.speaker(recent[point, -1]))
        if self.proposer is None:
            pointing = self.pointer(recent[:, -1:], encoded.patch_features)
            return self.coordinate_head(pointing.features[point, -1]) + pointing.prior[point, -1]
        if (begun := point & step.needs_states).any():
            steps = nn.functional.pad(begun[:, None], (step.ids.shape[1] - 1, 0))
            requests = find_requests(self.config, step.ids, steps, self.encoder.embed)
            # The caller's own start may end within a box, which then began up to three steps ago.
            features = self.pointer(recent[:, -4:], encoded.patch_features).features
            features = features[requests.rows, requests.starts - step.ids.shape[1]]
            proposals = self._propose(requests, features, encoded, step.ids)
            step.keep(requests.rows, proposals.voted() if self.config.box_voting else proposals)
        return step.edge_logits(point)

    def _propose(self, requests: BoxRequests, features: torch.Tensor, encoded: Any, ids: torch.Tensor) -> Proposals:
        assert self.proposer is not None
        photos = requests.rows * len(encoded.patch_features) // len(ids)
        used, among_used = photos.unique(return_inverse=True)
        return self.proposer(encoded.patch_features[used], among_used, requests, encoded.asked[photos], features)

    def _word_logits(self, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.lm_head(features), self.marker_head(features)], dim=-1)

    @torch.no_grad()
    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Greedy search, beam search or sampling, with `GenerationMixin.generate`'s arguments.

        The output always follows the template and ends within the length limit; `MSGeNLogitsProcessor` runs after the
        caller's processors to see to that. `encoder_outputs` or `decoder_memory` may stand in for `pixel_values`.
        `decoder_prefixes` lists the ids that each question's output must begin with; they may differ in length.
        """
        input_ids = kwargs.pop("input_ids", inputs)
        if input_ids is None:
            raise ValueError("generate() needs the question's input_ids")

        def setting(name: str) -> Any:
            return generation_setting(name, kwargs, generation_config, self.generation_config)

        if kwargs.get("assistant_model") is not None or setting("prompt_lookup_num_tokens"):
            raise ValueError("assisted decoding is not supported: the Selector routes one step at a time")
        if (max_new_tokens := setting("max_new_tokens")) is None and setting("max_length") is None:
            kwargs["max_length"] = DEFAULT_MAX_LENGTH
        elif max_new_tokens is not None and generation_config is None:
            kwargs.setdefault("max_length", None)  # or each call warns that both limits are set
        # Nucleus sampling is not cut to the library's default top 50, which Seq2SeqTrainer also writes into the model.
        is_nucleus = setting("do_sample") and (setting("top_p") or 1) < 1
        if is_nucleus and generation_setting("top_k", kwargs, generation_config) is None:
            kwargs["top_k"] = 0 if setting("top_k") in (None, 50) else setting("top_k")
        prefixes = kwargs.pop("decoder_prefixes", None)
        selector = MSGeNLogitsProcessor(self.config, input_ids, setting("max_length"), max_new_tokens, prefixes)

        # Encode here and drop the inputs, which would otherwise be repeated for each beam.
        kwargs.pop("labels", None)
        given = {name: kwargs.pop(name, None) for name in ("pixel_values", "attention_mask", "vision_features")}
        recorded = {name: bool(setting(name)) for name in ("output_attentions", "output_hidden_states")}
        memory = kwargs.pop("decoder_memory", None) or MSGeNMemory(
            kwargs.pop("encoder_outputs", None) or self.encoder(input_ids, **given, return_dict=True, **recorded), {}
        )
        encoded: Any = memory.encoded
        output = super().generate(
            input_ids,
            generation_config,
            [*(logits_processor or []), selector],
            # Zero wide: the loop reads its length and the recorded outputs, and repeating it costs nothing.
            encoder_outputs=BaseModelOutput(
                encoded.last_hidden_state[..., :0], encoded.hidden_states, encoded.attentions
            ),
            attention_mask=encoded.attention_mask,
            decoder_memory=memory,
            decoder_selector=selector,
            **kwargs,
        )
        selector.warn_if_limited(getattr(output, "sequences", output))
        return output

    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, decoder_selector: MSGeNLogitsProcessor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        # With a cache `forward` sees only the last token, and the grammar needs them all.
        if decoder_selector is not None:
            decoder_selector.plan(input_ids)
        return super().prepare_inputs_for_generation(input_ids, decoder_selector=decoder_selector, **kwargs)

    def prepare_decoder_input_ids_from_labels(self, labels: torch.Tensor) -> torch.Tensor:
        shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORE_INDEX, self.config.pad_token_id)

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:  # type: ignore[override]
        self.encoder.embed_tokens = value

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        raise NotImplementedError(
            "the marker and the coordinates follow the words and already have rows of their own; "
            "add any words to the donor before the warm start"
        )

    def load_adapter(self, peft_model_id: str | None = None, adapter_name: str | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """`from_pretrained` calls this on an adapter. Transformers' loader would not check the stamp."""
        peft = importlib.import_module("peft")  # with a statement, a checkpoint's code would demand it
        given = kwargs.pop("adapter_state_dict", None)
        if given is None:
            given = peft.load_peft_weights(peft_model_id, "cpu", **kwargs.get("adapter_kwargs") or {})
        weights = {name.removeprefix("base_model.model."): value for name, value in given.items()}
        refuse_other_base(self, weights, "")
        report = super().load_adapter(peft_model_id, adapter_name, adapter_state_dict=dict(given), **kwargs)
        if f"stamp.{STAMP_KEY}" in weights:  # Transformers 5.17 leaves out the modules_to_save
            peft.set_peft_model_state_dict(self, weights, adapter_name or "default")
        return report

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        record_parts(self)
        # Saving records only the one class named in register_for_auto_class().
        reference = f"{type(self).__module__.rpartition('.')[2]}.{type(self).__name__}"
        self.config.auto_map = {**getattr(self.config, "auto_map", {}), **dict.fromkeys(AUTO_CLASSES, reference)}
        if kwargs.get("push_to_hub"):
            kwargs["private"] = kwargs.get("private") is not False
        super().save_pretrained(save_directory, *args, **kwargs)

    def push_to_hub(self, repo_id: str, *, max_shard_size: int | str = "50GB", **kwargs: Any) -> Any:  # type: ignore[override]
        """As for any model, but with a card of its own, and a new repository is private unless `private=False`."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, max_shard_size=max_shard_size)
            return publish(folder, repo_id, self.config, **kwargs)


MSGeNForExplainedVQA.register_for_auto_class("AutoModel")
