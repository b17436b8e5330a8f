import re

import pytest
import torch
from helpers import QUESTIONS, SIZES, VARIANTS, make_batch, make_model, make_photos
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from modeling_msgen.coordinates_msgen import smooth_bins
from processing_msgen import find_regions

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length constraints", "ignore:the length limit ended")

METHODS = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 3},
    "nucleus": {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
    "sampled_beams": {"do_sample": True, "num_beams": 5, "top_p": 0.5, "temperature": 0.3},
}
MODELS = {name: make_model(**settings) for name, settings in VARIANTS.items()}


def check_output(model, processor, sequences, limit, direct=False):
    """Match the tokens' spelling against a regular expression that shares nothing with the grammar's automaton."""
    config = model.config
    assert sequences.shape[1] <= limit + 1
    words = r"(?:(?!<label>|<loc_|</s>|<s>|<pad>).)+?"
    box = (f"<label>{words}" if config.use_box_labels else "") + r"(?:<loc_\d+>){4}"
    explanation = f"(?:(?!<label>|<loc_|</s>|<s>|<pad>).|{box})+"
    template = {"beta": rf"Because{explanation}\. Answer:{words}", "alpha": rf"Answer:{words}\. Because{explanation}"}
    pattern = f"Answer:{words}" if direct or config.direct_task else template[config.order]
    results = processor.post_process_explanations(sequences, SIZES)
    for index, (row, result) in enumerate(zip(sequences, results, strict=True)):
        text = processor.tokenizer.decode(row, clean_up_tokenization_spaces=False)
        if config.vlm_config is not None:
            text = re.sub("^: ", "</s>", text).replace("<end_of_utterance>", "</s>")
        assert re.fullmatch(f"</s>{pattern}</s>(<pad>|</s>)*", text, re.DOTALL), text
        bins = [int(number) for number in re.findall(r"<loc_(\d+)>", text)]
        assert all(bins[i] <= bins[i + 2] and bins[i + 1] <= bins[i + 3] for i in range(0, len(bins), 4))
        assert result["answer"]
        assert (result["explanation"] is None) == (direct or config.direct_task)
        assert result["explanation"] != ""
        regions = find_regions(result["explanation"] or "")
        assert [{"label": label, "box": list(box)} for label, box in regions] == result["regions"]
        assert 4 * len(regions) == len(bins)
        height, width = SIZES[index * 3 // len(sequences)]
        assert all(0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height for _, (x1, y1, x2, y2) in regions)
        assert all(bool(label) == config.use_box_labels for label, _ in regions)
    return results


class Favour(LogitsProcessor):
    """Pushes the model, at random, towards the tokens that matter to the grammar."""

    def __init__(self, config):
        template = [token for ids in config.template_token_ids.values() for token in ids]
        self.tokens = [*template, *config.blank_token_ids[:3], config.pad_token_id, *[config.marker_token_id] * 4]
        self.separator = config.template_token_ids["explanation_separator"]

    def __call__(self, input_ids, scores):
        scores = scores.index_add(1, torch.tensor(self.tokens), 6 * torch.rand(len(scores), len(self.tokens)))
        # Under order alpha, an explanation begins only once the separator is spelled.
        rows = (input_ids[:, -1] == self.separator[0]) & (torch.rand(len(scores)) < 0.7)
        scores[rows, self.separator[1]] += 20
        return scores


@pytest.mark.parametrize("method", METHODS)
@given(variant=st.sampled_from(list(VARIANTS)), limit=st.integers(7, 24), seed=st.integers(0, 999), push=st.booleans())
def test_random_weights_always_give_valid_output(method, variant, limit, seed, push):
    model, processor = MODELS[variant]
    torch.manual_seed(seed)
    inputs = processor(images=make_photos(seed), text=QUESTIONS, return_tensors="pt")
    processors = [Favour(model.config)] if push else None
    sequences = model.generate(**inputs, **METHODS[method], max_new_tokens=limit, logits_processor=processors)
    check_output(model, processor, sequences, limit)


@pytest.mark.parametrize("variant", sorted(set(VARIANTS) - {"direct", "alpha_direct"}))
def test_the_random_models_do_draw_boxes(variant):
    model, processor = MODELS[variant]
    torch.manual_seed(0)
    options = {"do_sample": True, "num_return_sequences": 8, "logits_processor": [Favour(model.config)]}
    sequences = model.generate(**make_batch(processor), **options, max_new_tokens=40)
    assert sum(len(result["regions"]) for result in check_output(model, processor, sequences, 40)) >= 3


@pytest.mark.parametrize(("variant", "shortest"), [("default", 7), ("alpha", 7), ("direct", 4)])
def test_a_limit_too_short_for_the_template_is_an_error(variant, shortest):
    model, processor = MODELS[variant]
    inputs = make_batch(processor)
    for limits in ({"max_new_tokens": shortest}, {"max_length": shortest + 1}):
        check_output(model, processor, model.generate(**inputs, **limits), shortest)
        with pytest.raises(ValueError, match=f"too short for the template, which needs max_new_tokens >= {shortest}"):
            model.generate(**inputs, **{name: value - 1 for name, value in limits.items()})


def test_an_endless_explanation_leaves_room_for_the_answer():
    model, processor = MODELS["default"]
    (word,) = processor.tokenizer.encode(" cup")
    with pytest.warns(UserWarning, match="length limit ended"):
        ids = model.generate(**make_batch(processor), sequence_bias=[[[word], 1000.0]])
    assert {result["answer"] for result in check_output(model, processor, ids, 127)} == {" ".join(["cup"] * 8)}


@pytest.mark.filterwarnings("error:the length limit ended")
def test_output_that_ends_by_itself_gives_no_warning():
    model, processor = MODELS["direct"]
    assert model.generate(**make_batch(processor), sequence_bias=[[[2], 1000.0]]).shape[1] < 8


def test_the_limit_is_found_wherever_it_is_set():
    model, processor = make_model(max_position_embeddings=30)
    inputs = {**make_batch(processor), "min_new_tokens": 500}
    for options, length in [
        ({}, 29),
        ({"generation_config": GenerationConfig(max_length=12)}, 11),
        ({"generation_config": GenerationConfig(max_new_tokens=13)}, 13),
        ({"max_new_tokens": 14, "max_length": 9}, 14),
    ]:
        sequences = model.generate(**inputs, **options)
        assert sequences.shape[1] == length + 1
        check_output(model, processor, sequences, length)
    model.generation_config.max_new_tokens = 10
    check_output(model, processor, model.generate(**inputs), 10)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("num_beams", [1, 3])
def test_cached_uncached_padded_and_single_decoding_agree(variant, num_beams):
    model, processor = MODELS[variant]
    options = {"num_beams": num_beams, "max_new_tokens": 24}
    batch = make_batch(processor, labels=False)
    assert not batch.attention_mask.all()
    cached = model.generate(**batch, **options)
    assert cached.tolist() == model.generate(**batch, **options, use_cache=False).tolist()
    if model.config.vlm_config is None:
        assert cached.tolist() == model.generate(**batch, **options, cache_implementation="static").tolist()
    for row in range(3):
        single = model.generate(**make_batch(processor, slice(row, row + 1), labels=False), **options)[0]
        assert cached[row, : len(single)].tolist() == single.tolist()


@pytest.mark.parametrize("cache_name", ["cache", "past_key_values"])
def test_stepping_forward_by_hand_matches_one_pass(cache_name):
    model, processor = MODELS["default"]
    batch = make_batch(processor)
    ids = model.prepare_decoder_input_ids_from_labels(batch.pop("labels"))
    first = model(**batch, decoder_input_ids=ids[:, :5], use_cache=True)
    cache = first.get("cache", first.get("past_key_values"))
    rest = model(**batch, decoder_input_ids=ids[:, 5:], **{cache_name: cache})
    expected = model(**batch, decoder_input_ids=ids).logits
    assert_close(torch.cat([first.logits, rest.logits], 1), expected, atol=1e-3, rtol=1e-4)


def test_scores_are_the_chosen_modules_plus_the_selectors():
    model, processor = make_model(coordinate_smoothing=0)
    config, tokenizer = model.config, processor.tokenizer
    batch = make_batch(processor, labels=False)
    start = tokenizer.convert_tokens_to_ids(["</s>", "Because", "<label>", "Ġcup"])
    seen = set()
    for word in range(100, 140):  # inside a label, where the Selector has a choice
        ids = torch.tensor([[*start, word]] * 3)
        step = model.generate(
            **batch, decoder_input_ids=ids, max_new_tokens=11, output_scores=True, return_dict_in_generate=True
        ).scores[0]
        full = model(**batch, decoder_input_ids=ids)
        for scores, logits, s in zip(step, full.logits[:, -1], full.selector_logits[:, -1], strict=True):
            words = [i for i in range(config.marker_token_id) if i not in tokenizer.all_special_ids]
            legal = words if s > 0 else list(range(config.coordinate_token_id, config.vocab_size))
            expected = torch.full_like(scores, -torch.inf)
            expected[legal] = logits[legal].log_softmax(0) + max(s.sigmoid(), 1 - s.sigmoid()).log()
            assert_close(scores, expected, atol=1e-3, rtol=1e-4)
            seen.add(bool(s > 0))
        if len(seen) == 2:
            break
    assert seen == {True, False}


def test_coordinate_smoothing_against_a_plain_convolution():
    model, processor = MODELS["default"]
    batch, first = make_batch(processor, labels=False), model.config.coordinate_token_id
    ids = torch.tensor(
        [processor.tokenizer.convert_tokens_to_ids(["</s>", "Because", "<label>", "Ġcup", "<loc_3>"])] * 3
    )
    options = {"decoder_input_ids": ids, "max_new_tokens": 8, "output_scores": True, "return_dict_in_generate": True}
    smoothed, plain = (
        m.generate(**batch, **options).scores[0][:, first:].exp()
        for m in (model, make_model(coordinate_smoothing=0)[0])
    )
    bins = torch.arange(1000.0)
    for actual, p in zip(smoothed, plain, strict=True):
        width = 0.3 * p @ (bins - p @ bins).abs()
        expected = torch.exp(-(bins[:, None] - bins).abs() / width) @ p
        assert_close(actual, expected / expected.sum(), rtol=1e-3, atol=1e-8)


def test_smoothing_overrules_a_spike_at_the_border_only_when_the_model_is_unsure():
    bump = torch.exp(-(((torch.arange(1000) - 400) / 80) ** 2))
    for border, best in [(0.05, range(380, 420)), (0.7, [0])]:
        p = (1 - border) * bump / bump.sum() + 1e-9
        p[0] = border
        assert p.argmax() == 0
        assert smooth_bins(p.log(), 0.3).argmax().item() in best
    sure = torch.full((1000,), -30.0).index_fill(0, torch.tensor(777), 0)
    assert smooth_bins(sure, 0.3)[777].exp() > 0.99


def test_forced_tokens_cost_nothing():
    model, processor = MODELS["default"]
    output = model.generate(**make_batch(processor), max_new_tokens=7, output_scores=True, return_dict_in_generate=True)
    scores = model.compute_transition_scores(output.sequences, output.scores)
    assert (scores == 0).tolist() == [[True, False, True, True, True, False, True]] * 3


def test_beams_share_one_copy_of_the_cross_attention_keys():
    model, processor = make_model()
    calls, layer = [], model.decoder.layers[1]
    layer.encoder_attn.k_proj.register_forward_hook(lambda module, args, _: calls.append(len(args[0])))
    rows = set()
    layer.encoder_attn.register_forward_hook(lambda module, args, _: rows.add((len(args[0]), len(args[2][0]))))
    model.generate(**make_batch(processor), num_beams=4, max_new_tokens=12)
    assert calls == [3]
    assert rows == {(12, 3)}


def test_a_step_runs_only_the_head_that_it_needs():
    model, processor = make_model()
    steps = []
    model.register_forward_pre_hook(lambda *_: steps.append(set()))
    for name in ("decoder", "speaker", "lm_head", "pointer", "coordinate_head"):
        getattr(model, name).register_forward_hook(lambda *_, name=name: steps[-1].add(name))
    start = processor.tokenizer.convert_tokens_to_ids(["</s>", "Because", "<label>", "Ġcup", "<loc_3>"])
    inputs = make_batch(processor, slice(0, 1))
    model.generate(**inputs, decoder_input_ids=torch.tensor([start]), max_new_tokens=8)
    pointing, speaking = {"decoder", "pointer", "coordinate_head"}, {"decoder", "speaker", "lm_head"}
    assert steps == [pointing] * 3 + [set()] * 3 + [speaking, set()]


def test_a_proposed_box_takes_one_pass():
    model, processor = make_model(**VARIANTS["proposals"])
    lengths, proposed = [], []
    model.decoder.register_forward_hook(lambda _, args, output: lengths.append(args[0].shape[1]))
    model.proposer.register_forward_hook(lambda *_: proposed.append(True))
    start = processor.tokenizer.convert_tokens_to_ids(["</s>", "Because", "<label>", "Ġcup", "<loc_3>"])
    model.generate(**make_batch(processor, slice(0, 1)), decoder_input_ids=torch.tensor([start]), max_new_tokens=8)
    assert (lengths, proposed) == ([5, 6], [True])


@pytest.mark.parametrize("method", METHODS)
def test_callers_processors_apply(method):
    model, processor = MODELS["default"]
    inputs = {**make_batch(processor), **METHODS[method], "max_new_tokens": 20}
    banned = torch.tensor([*range(60, 256), model.config.marker_token_id])
    torch.manual_seed(0)
    assert torch.isin(model.generate(**inputs), banned).any()

    def ban(input_ids, scores):
        return scores.index_fill(1, banned, -torch.inf)

    own = LogitsProcessorList([ban])
    sequences = model.generate(**inputs, logits_processor=own)
    assert own == [ban]
    assert not torch.isin(sequences, banned).any()
    check_output(model, processor, sequences, 20)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": [lambda ids, scores: torch.full_like(scores, -torch.inf)]},
        {"forced_eos_token_id": 2, "forced_bos_token_id": 0},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.5, "min_length": 100},
        {"remove_invalid_values": True, "renormalize_logits": True},
    ],
)
def test_other_processors_cannot_break_the_grammar(method, options):
    model, processor = MODELS["default"]
    sequences = model.generate(**make_batch(processor), **METHODS[method], **options, max_new_tokens=20)
    check_output(model, processor, sequences, 20)


def test_nucleus_sampling_is_not_cut_to_fifty_tokens():
    model, processor = make_model(lively=False)
    model.generation_config.top_k = 50  # as Seq2SeqTrainer leaves it
    options = {"do_sample": True, "top_p": 0.9, "output_scores": True, "return_dict_in_generate": True}
    for extra, expected in (({}, range(200, 400)), ({"top_k": 50}, range(1, 51))):
        scores = model.generate(**make_batch(processor), **options, **extra, max_new_tokens=9).scores[1]
        assert scores[0].isfinite().sum().item() in expected


@pytest.mark.parametrize("variant", ["default", "alpha", "vlm"])
def test_the_prompt_chooses_the_direct_task_row_by_row(variant):
    model, processor = MODELS[variant]
    inputs = processor(make_photos(), QUESTIONS, direct=True, return_tensors="pt")
    check_output(model, processor, model.generate(**inputs, max_new_tokens=10), 10, direct=True)
    questions = ["Why?", "Why?", "Why?</s>Answer briefly</s>\nGive a very brief answer.<end_of_utterance>\nAssistant"]
    mixed = processor(make_photos(), questions, ["a"] * 3, ["b", None, "b"], return_tensors="pt")
    results = processor.post_process_explanations(model.generate(**mixed, num_beams=2, max_new_tokens=10), SIZES)
    assert [result["explanation"] is None for result in results] == [False, True, False]


def test_a_callers_encoder_outputs_can_be_used_twice():
    model, processor = MODELS["default"]
    batch = make_batch(processor, labels=False)
    encoded = model.get_encoder()(**batch)
    for num_beams in (3, 2):
        options = {"num_beams": num_beams, "max_new_tokens": 16}
        expected = model.generate(**batch, **options)
        assert model.generate(batch.input_ids, encoder_outputs=encoded, **options).tolist() == expected.tolist()


def test_attentions_come_back_with_a_row_for_each_beam():
    model, processor = make_model()
    model.set_attn_implementation("eager")
    batch = make_batch(processor)
    output = model.generate(
        **batch, num_beams=2, max_new_tokens=8, output_attentions=True, return_dict_in_generate=True
    )
    length = 16 + batch.input_ids.shape[1]
    assert output.cross_attentions[0][1].shape == (6, 4, 1, length)
    assert output.encoder_attentions[1].shape == (3, 4, length, length)


def test_half_precision_output_is_valid():
    model, processor = make_model()
    sequences = model.bfloat16().generate(**make_batch(processor), num_beams=2, max_new_tokens=24)
    check_output(model, processor, sequences, 24)


def test_a_start_outside_the_template_is_an_error():
    model, processor = MODELS["default"]
    with pytest.raises(ValueError, match="unfinished start of the template"):
        model.generate(**make_batch(processor), decoder_input_ids=torch.tensor([[2, 50]] * 3))
