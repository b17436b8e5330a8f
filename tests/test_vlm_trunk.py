"""The vision-language trunk, against the stock SmolVLM and against itself without its shortcuts."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import ANSWERS, EXPLANATIONS, QUESTIONS, make_batch, make_donor, make_model, make_photos
from huggingface_hub.errors import StrictDataclassError
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import msgen
from modeling_msgen.attention_msgen import attend
from modeling_msgen.vlm_reasoner_msgen import MSGeNVLMReasoner
from msgen.checkpoints import load_checkpoint

SMALLEST = "HuggingFaceTB/SmolVLM-256M-Instruct"


@torch.no_grad()
def assert_donors_logits(name, tolerance, **settings):
    model, processor = msgen.from_smolvlm(name, **settings)
    stock = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    inputs = processor(make_photos()[0], "What is on the table?", return_tensors="pt")
    ids = torch.tensor([processor.tokenizer.encode(": Because the cup is there", add_special_tokens=False)])
    size, pixels = stock.config.vision_config.image_size, inputs.pixel_values
    corners = range(0, pixels.shape[-1], size)
    tiles = [pixels[..., top : top + size, left : left + size] for top in corners for left in corners]
    if len(tiles) > 1:
        tiles.append(torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True))
    expected = stock(torch.cat([inputs.input_ids, ids], 1), pixel_values=torch.stack(tiles, 1)).logits
    for training in (False, True):  # whichever head the Selector takes, and any mixture
        model.selector.train(training)
        logits = model(**inputs, decoder_input_ids=ids).logits[..., : expected.shape[-1]]
        assert_close(logits, expected[:, -ids.shape[1] :], atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm"])
@pytest.mark.parametrize("settings", [{}, {"image_size": 64}, {"recipe": "paper"}])
def test_the_model_starts_with_a_tiny_donors_logits(model_type, settings):
    assert_donors_logits(make_donor(model_type), 1e-4, **settings)


def test_the_model_starts_with_the_real_donors_logits():
    assert_donors_logits(SMALLEST, 2e-3)


@pytest.mark.parametrize("size", [512, 1024])
def test_the_prompt_and_the_pixels_are_the_stock_processors(size):
    _, processor = msgen.from_smolvlm(SMALLEST, image_size=size)
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": size}, max_image_size={"longest_edge": 512}, do_image_splitting=size > 512
    )
    tokenizer = AutoTokenizer.from_pretrained(SMALLEST)
    stock = Idefics3Processor(images, tokenizer, image_seq_len=64)
    photo = make_photos()[2].resize((size, size))
    content = [{"type": "image"}, {"type": "text", "text": "What is it?\nGive a very brief answer."}]
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], None, tokenize=False, add_generation_prompt=True
    )
    expected = stock(images=[photo], text=chat, return_tensors="pt")
    actual = processor(photo, "What is it?", direct=True, return_tensors="pt")
    assert [*actual.input_ids[0].tolist(), processor.template.frame.decoder_start] == expected.input_ids[0].tolist()
    assert_close(actual.pixel_values[0, :, :512, :512], expected.pixel_values[0, 0], atol=1e-5, rtol=0)


@pytest.fixture
def always_shared(monkeypatch):
    """A model this narrow would otherwise find one long sequence too costly."""
    monkeypatch.setattr(MSGeNVLMReasoner, "_cost", lambda self, rows, length: rows * length)


def test_questions_that_share_a_photo_give_the_loss_and_gradients_of_single_ones(always_shared):
    model, processor = make_model(vlm=True)
    photos = [make_photos()[2]] * 3 + [make_photos(1)[2]] * 2
    order = [0, 1, 2, 2, 0]
    texts = [[values[index] for index in order] for values in (QUESTIONS, ANSWERS, EXPLANATIONS)]
    lengths, encoded = [], []
    model.decoder.model.norm.register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[:2].numel()))
    model.encoder.vision.backbone.register_forward_hook(lambda *_: encoded.append(1))

    def gradients(batches):
        model.zero_grad()
        loss = sum(model(**batch, num_items_in_batch=1).loss for batch in batches)
        loss.backward()
        return loss, {name: value.grad.clone() for name, value in model.named_parameters()}

    together = gradients([processor(photos, *texts, return_tensors="pt")])
    assert len(encoded) == 2
    apart = gradients(processor(*example, return_tensors="pt") for example in zip(photos, *texts, strict=True))
    assert_close(together, apart, atol=2e-3, rtol=1e-3)
    assert lengths[0] <= sum(lengths[1:]) - 3 * len(processor.template.frame.start)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_generation_with_a_shared_photo_matches_generation_without_sharing(num_beams, always_shared):
    model, processor = make_model(vlm=True, image_size=64)
    model.set_attn_implementation("eager")
    inputs = processor(make_photos()[0], [*QUESTIONS, QUESTIONS[2]], return_tensors="pt")
    options = {"num_beams": num_beams, "max_new_tokens": 20, "return_dict_in_generate": True, "output_scores": True}
    shared = model.generate(**inputs, **options)
    plain = model.generate(**inputs, **options, output_attentions=True)  # which needs a row for each question
    assert plain.decoder_attentions[0][0].shape == (4 * num_beams, 4, 1, inputs.input_ids.shape[1] + 1)
    assert shared.sequences.tolist() == plain.sequences.tolist()
    assert_close(shared.scores, plain.scores, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_the_pointers_grid_joins_the_tiles_in_their_places():
    vision = make_model(vlm=True, image_size=64)[0].encoder.vision
    features = torch.randn(1, 5, 64, 24)
    moved = features.clone()
    moved[0, 1, 2 * 8 + 5] = torch.randn(24)  # the top right tile, row 2, column 5
    change = (vision(moved, True)[1] - vision(features, True)[1]).norm(dim=-1)
    assert divmod(change.argmax().item(), 16) == (2, 13)


@torch.no_grad()
def test_a_box_in_the_question_carries_the_image_tokens_under_it():
    model, processor = make_model(vlm=True)
    inputs = processor(make_photos()[2], "What is [this](32, 0, 63.9, 63.9)?", return_tensors="pt")
    ids, encoded = inputs.input_ids[0], model.encoder(**inputs)
    states = encoded.last_hidden_state[0]
    right_half = states[ids == model.config.vlm_config.image_token_id][[1, 3]].mean(0)
    coordinates = ids >= model.config.coordinate_token_id
    assert_close(states[coordinates], model.encoder.embed(ids[coordinates]) + right_half, atol=0.01, rtol=0)
    assert_close(encoded.asked.view(8, 8), (torch.arange(8) >= 4).float().expand(8, 8), atol=0.02, rtol=0)


def test_a_black_photo_is_a_photo():
    model, processor = make_model(vlm=True)
    batch = make_batch(processor)
    assert model(**{**batch, "pixel_values": torch.zeros_like(batch.pixel_values)}).loss.isfinite()


def test_the_resolution_is_saved_and_can_be_raised(tmp_path):
    for part in make_model(vlm=True):
        part.save_pretrained(tmp_path / "one")
    for part in load_checkpoint(tmp_path / "one", image_size=64):
        part.save_pretrained(tmp_path / "four")
    model, processor = load_checkpoint(tmp_path / "four")
    assert model(**make_batch(processor)).pointer_scores.shape[-1] == 16 * 16
    with pytest.raises(StrictDataclassError, match="1 to 6 tiles of 32 px"):
        load_checkpoint(tmp_path / "one", image_size=48)


def test_what_the_trunk_cannot_do_is_refused():
    model, processor = make_model(vlm=True)
    batch = make_batch(processor, labels=False)
    with pytest.raises(ValueError, match="needs a dynamic cache"):
        model.generate(**batch, cache_implementation="static", max_new_tokens=9)
    with pytest.raises(ValueError, match="each prompt needs 4 image tokens"):
        model.generate(batch.input_ids[:, -5:], pixel_values=batch.pixel_values)
    with pytest.raises(ValueError, match="come from the donor and cannot be chosen: d_model"):
        msgen.from_smolvlm(make_donor(), d_model=96)
    with pytest.raises(ValueError, match="expected a idefics3 or smolvlm checkpoint"):
        msgen.from_smolvlm("microsoft/resnet-50")


def test_without_a_network_the_error_says_what_to_download_and_where_to_put_it(tmp_path):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", "import msgen; msgen.from_smolvlm()"]
    last_line = subprocess.run(command, env=environment, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "hf download HuggingFaceTB/SmolVLM-500M-Instruct" in last_line
    assert last_line.endswith(f"models--HuggingFaceTB--SmolVLM-500M-Instruct into {tmp_path}")


@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
def test_attention_in_bf16_gives_the_values_and_gradients_of_sdpa_in_fp64(mask):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 130, 8).bfloat16().requires_grad_() for heads in (6, 2, 2)]
    exact = [part.detach().double().requires_grad_() for part in inputs]
    allowed = (torch.rand(2, 1, 130, 130) < 0.2) | torch.eye(130, dtype=torch.bool)
    given = {"boolean": allowed, "additive": allowed.bfloat16().log()}.get(mask)
    module = SimpleNamespace(is_causal=mask != "none", num_key_value_groups=3)
    actual = attend(module, *inputs, given, scaling=0.25)[0]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *exact, None if given is None else allowed, is_causal=mask == "causal", scale=0.25, enable_gqa=True
    ).transpose(1, 2)
    weights = torch.randn_like(actual)
    for output in (actual, expected):
        (output * weights).sum().backward()
    assert_close(actual.double(), expected, atol=0.02, rtol=0.02)
    assert_close([part.grad.double() for part in inputs], [part.grad for part in exact], atol=0.04, rtol=0.02)
