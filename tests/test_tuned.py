"""The tuned path, against the plain one."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import QUESTIONS, VARIANTS, make_batch, make_model, make_photos
from PIL import Image
from torch import nn
from torch.testing import assert_close

import msgen
from msgen.photos import PhotoReader, SightCache
from msgen.tuned import StateTree, int8, make_twin

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")
needs_int8 = pytest.mark.skipif(not int8.has_int8(), reason="int8 is for x86 processors")

PHOTOS = make_photos()
# Photos come back after others, questions repeat, and two asked boxes differ only in their last corner.
EXAMPLES = [
    {"image": PHOTOS[photo], "question": question}
    for photo, question in [
        *enumerate(QUESTIONS),
        (0, QUESTIONS[1]),
        (0, QUESTIONS[1]),
        (2, "What is [this](1, 2, 30, 10)?"),
        (2, "What is [this](1, 2, 30, 60)?"),
    ]
]


def pipeline(model, processor, optimize):
    return msgen.ExplainedVQAPipeline(model, optimize, processor=processor, device="cpu", max_new_tokens=24)


def assert_same(actual, expected, tolerance=1e-2):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours["answer"], ours["explanation"]) == (theirs["answer"], theirs["explanation"])
        scores = [[part["score"] for part in (result, *result["regions"])] for result in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], rel=tolerance, abs=0)


@pytest.mark.parametrize("variant", ["default", "two_stages", *(name for name in VARIANTS if "vlm" in name)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "top_p": 0.9}], ids=str)
def test_lossless_steps_change_no_token(variant, options):
    parts = make_model(**VARIANTS[variant])
    for batch_size in (1, len(EXAMPLES)):
        results = []
        for optimize in ("lossless", False):
            torch.manual_seed(0)
            results.append(pipeline(*parts, optimize)(EXAMPLES[: 2 * batch_size], batch_size=batch_size, **options))
        assert_same(*results)


def test_a_tree_computes_each_token_once(monkeypatch):
    monkeypatch.setattr("msgen.tuned.tree.PASS_LENGTH", {True: 5})
    model, processor = make_model(vlm=True)
    batch = processor(PHOTOS[0], ["Is there a dog?", "Is there a cup?"], return_tensors="pt")
    ids = torch.tensor([[model.config.decoder_start_token_id, 70, 71, 72]] * 4)
    ids[1, 3] = ids[2, 1] = 80
    expected = model(**batch, decoder_input_ids=ids, output_hidden_states=True).decoder_hidden_states[-1]

    lengths, prompts = (
        [],
        [row[mask.bool()].tolist() for row, mask in zip(batch.input_ids, batch.attention_mask, strict=True)],
    )
    model.decoder.model.norm.register_forward_hook(lambda _, args, output: lengths.append(output.shape[1]))
    with torch.no_grad():
        lookup = StateTree(model).add_prompts(["photo"] * 2, prompts, model.encoder(**batch).last_hidden_state)
        for _ in range(2):
            assert_close(lookup(ids, torch.ones_like(ids).bool(), False), expected, atol=1e-4, rtol=1e-4)
    rows = [(*prompts[index // 2], *row) for index, row in enumerate(ids.tolist())]
    assert sum(lengths) == len({row[:end] for row in rows for end in range(1, len(row) + 1)})


def test_an_explanation_that_repeats_its_question_takes_few_passes():
    model, processor = make_model(vlm=True)
    question = "the spoon is next to the tea cup there"
    wanted = processor.template.encode_target("cup", question, (40, 60))

    def dictate(ids, scores):
        return scores.index_fill(1, torch.tensor(wanted[ids.shape[1] - 1]), 1e4)

    passes = []
    model.decoder.model.norm.register_forward_hook(lambda *_: passes.append(True))
    result = pipeline(model, processor, True)(PHOTOS[0], f"Is {question}", logits_processor=[dictate])
    assert result["explanation"] == question
    assert len(passes) <= 0.6 * len(wanted)


@needs_int8
@pytest.mark.parametrize("rows", [1, 7, 130])
def test_int8_survives_outliers_whatever_the_kernel_or_the_batch(rows, monkeypatch):
    monkeypatch.setattr(int8, "PIECE", 10_000)
    torch.manual_seed(rows)
    layers = [nn.Linear(256, 96), nn.Linear(256, 33, bias=False)]
    inputs = torch.randn(rows, 256) * torch.logspace(0, 3, rows)[:, None]
    inputs[:, 5] *= 50
    with torch.no_grad():
        expected = torch.cat([layer(inputs) for layer in layers], 1)
        fast, other = (int8.Int8Linear(layers, kernel) for kernel in (int8.as_matmul, int8.as_convolution))
        assert ((fast(inputs) - expected).norm(dim=1) < 0.03 * expected.norm(dim=1)).all()
        assert_close(fast(inputs), other(inputs), rtol=1e-4, atol=1e-4 * expected.abs().max())
        assert_close(fast(inputs[:1]), fast(inputs)[:1], rtol=1e-3, atol=1e-3)
        assert_close(fast(torch.zeros(1, 256))[0, :96], layers[0].bias)
        first, second = int8.to_int8(layers)
        first(2 * inputs)  # an interrupted pass leaves its other half behind
        assert_close(torch.cat([second(inputs), first(inputs)], 1).roll(-33, 1), fast(inputs), rtol=1e-3, atol=1)


@needs_int8
def test_int8_leaves_the_model_as_it_was(monkeypatch, tmp_path):
    monkeypatch.setattr(int8, "MIN_WEIGHTS", 0)
    model, processor = make_model(d_model=64, encoder_ffn_dim=128, decoder_ffn_dim=128, lively=False)
    before, batch = copy.deepcopy(model), make_batch(processor)
    with torch.no_grad():
        exact, rough = (network(**batch).logits for network in (model, make_twin(model, lossless=False)))
    assert 1e-4 < (rough - exact).norm() / exact.norm() < 0.05

    vqa = pipeline(model, processor, True)
    vqa(EXAMPLES[:2])
    vqa.save_pretrained(tmp_path)
    assert_close(msgen.load_checkpoint(tmp_path)[0].state_dict(), before.state_dict(), rtol=0, atol=0)
    model(**batch).loss.backward()
    assert model.decoder.layers[0].fc1.weight.grad.any()


@needs_int8
def test_int8_on_the_vision_language_trunk(monkeypatch):
    monkeypatch.setattr(int8, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(int8, "BLOCK", 8)
    monkeypatch.setattr(int8, "_hadamard", int8._hadamard.__wrapped__)
    model, processor = make_model(vlm=True)
    twin, batch = make_twin(model, lossless=False), make_batch(processor)
    assert isinstance(twin.decoder.model.layers[0].mlp.up_proj, int8.Int8Share)
    assert isinstance(twin.encoder.vision.backbone.encoder.layers[0].self_attn.q_proj, int8.Int8Share)
    with torch.no_grad():
        assert twin(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), rel=0.03)
    assert_same(pipeline(model, processor, True)(EXAMPLES[:3]), pipeline(twin, processor, False)(EXAMPLES[:3]), 0.5)


@needs_int8
@pytest.mark.parametrize("options", [{"r": 64}, {"use_dora": True}], ids=str)
def test_int8_leaves_an_adapters_layers_to_it(monkeypatch, options):
    monkeypatch.setattr(int8, "MIN_WEIGHTS", 0)
    model, processor = make_model(d_model=64)
    vqa = pipeline(adapted := msgen.add_adapter(model, **options).eval(), processor, True)
    before = vqa(EXAMPLES[0])["answer"]
    adapted.merge_adapter()
    with adapted.disable_adapter():
        assert vqa(EXAMPLES[0])["answer"] == before


@pytest.mark.parametrize("vlm", [False, True])
def test_new_weights_and_switched_adapters_are_noticed(vlm):
    model, processor = make_model(vlm=vlm)
    vqa, seen = pipeline(model, processor, True), []

    def check():
        assert_same(results := vqa(EXAMPLES[:3]), pipeline(vqa.model, processor, False)(EXAMPLES[:3]))
        seen.append(tuple(f"{result['score']:.2e}" for result in results))

    check()
    for value in model.encoder.vision.parameters():
        value.data += 0.1 * torch.randn_like(value)
    check()
    vqa.model = adapted = msgen.add_adapter(model).eval()
    for value in adapted.parameters():
        value.data += 0.1 * torch.randn_like(value) * value.requires_grad
    check()
    with adapted.disable_adapter():
        check()
    assert len(set(seen)) == 3 and seen[3] == seen[1]


def test_each_photo_is_encoded_once_in_bounded_memory():
    model, processor = make_model()
    counts, photos = [], list(map(PhotoReader(processor.image_processor, may_draft=False), PHOTOS))
    model.encoder.vision.register_forward_hook(lambda _, args, output: counts.append(len(args[0])))
    pipeline(model, processor, True)(EXAMPLES, batch_size=2)
    assert counts == [2, 1]

    counts.clear()
    cache = SightCache(model.encoder, max_bytes=2 * 2 * 16 * 32 * 4)  # two photos' tokens and patches
    for index in (0, 1, 0, 2, 0, 1):
        cache([photos[index]])
    assert len(counts) == 4


def test_a_file_is_known_by_its_content(tmp_path):
    vqa, path = pipeline(*make_model(), True), tmp_path / "frame.png"
    for photo in PHOTOS[:2]:
        photo.save(path)
        assert vqa(path, QUESTIONS[0]) == vqa(photo, QUESTIONS[0])
    assert pickle.loads(pickle.dumps(vqa.runner)).optimize is True


def test_a_large_jpeg_decoded_small_keeps_its_size_and_its_look(tmp_path):
    exif, path = Image.Exif(), tmp_path / "large.jpg"
    exif[0x0112] = 6
    PHOTOS[0].resize((1203, 801)).save(path, exif=exif)
    image_processor = make_model()[1].image_processor
    fast, exact = (PhotoReader(image_processor, may_draft)(path) for may_draft in (True, False))
    assert fast.size == exact.size == (1203, 801)
    assert 0 < np.abs(fast.pixels - exact.pixels).mean() < 0.03


@pytest.mark.skipif(not (torch.cuda.is_available() or torch.mps.is_available()), reason="there is no GPU")
@pytest.mark.parametrize("vlm", [False, True])
def test_a_gpu_is_chosen_and_agrees(vlm):
    model, processor = make_model(vlm=vlm)
    expected = pipeline(model, processor, False)(EXAMPLES, num_beams=2)
    exact, fast = (msgen.ExplainedVQAPipeline(model, way, processor=processor) for way in ("lossless", True))
    assert exact.device.type != "cpu"
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same(exact(EXAMPLES, batch_size=4, num_beams=2, max_new_tokens=24), expected)
    assert all(result["answer"] for result in fast(EXAMPLES, batch_size=4, max_new_tokens=24))
    assert model.dtype == torch.float32
