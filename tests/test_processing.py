import io
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import ANSWERS, EXPLANATIONS, QUESTIONS, SIZES, make_batch, make_model, make_photos, make_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from processing_msgen import (
    MSGeNImageProcessor,
    MSGeNProcessor,
    Region,
    find_regions,
    format_notation,
    load_photo,
    parse_notation,
    photo_size,
)


def make_processor(**settings):
    return MSGeNProcessor(MSGeNImageProcessor(size={"height": 8, "width": 8}), make_tokenizer(), **settings)


PROCESSORS = {order: make_processor(order=order) for order in ("alpha", "beta")}
PROCESSOR = PROCESSORS["beta"]
PHOTO = Image.new("RGB", (200, 100))
AWKWARD = st.lists(
    st.sampled_from([*"[]()\\,.! aé猫1", "<loc_5>", "</s>", "<label>", "<pad>", "[x](1, 2, 3, 4)", " Answer"]),
    max_size=6,
).map("".join)


def read_back(processor, labels, sizes):
    return processor.post_process_explanations([[2, *row] for row in labels], sizes)


@st.composite
def photo_and_box(draw):
    width, height = draw(st.integers(1, 3000)), draw(st.integers(1, 3000))
    (x1, x2), (y1, y2) = (
        sorted(draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in (width, height)
    )
    return width, height, [x1, y1, x2, y2]


@given(photo_and_box())
def test_boxes_round_trip_on_photos_of_any_shape(case):
    width, height, box = case
    explanation = format_notation([Region("cup", box)])
    labels = PROCESSOR(Image.new("L", (width, height)), "Where?", "here", explanation)["labels"]
    tokens = [token for token in PROCESSOR.tokenizer.convert_ids_to_tokens(labels[0]) if token.startswith("<loc_")]
    sides = [width, height] * 2
    bins = [min(math.floor(Fraction(1000 * value, side)), 999) for value, side in zip(box, sides, strict=True)]
    assert tokens == [f"<loc_{index}>" for index in bins]
    (region,) = read_back(PROCESSOR, labels, [(height, width)])[0]["regions"]
    for before, after, side in zip(box, region["box"], sides, strict=True):
        assert abs(after - before) <= (0 if side < 1000 else side / 1000 + 1)


@given(text=AWKWARD, label=AWKWARD, tail=AWKWARD, answer=AWKWARD, order=st.sampled_from(["alpha", "beta"]))
def test_any_text_survives_the_notation_and_the_tokens(text, label, tail, answer, order):
    pieces = [f"a{text}", Region(f"{label}b".strip(), (1, 2, 30, 40)), f"{tail}c"]
    explanation = format_notation(pieces)
    assert parse_notation(explanation) == pieces
    labels = PROCESSORS[order](PHOTO, "Why?", f"d{answer}d", explanation)["labels"]
    (result,) = read_back(PROCESSORS[order], labels, [(100, 200)])
    assert (result["answer"], result["explanation"]) == (f"d{answer}d", explanation)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "Because the<label> cup<loc_100><loc_100><loc_500><loc_999> is red. Answer: red</s>"),
        ({"order": "alpha"}, "Answer: red. Because the<label> cup<loc_100><loc_100><loc_500><loc_999> is red</s>"),
        ({"use_box_labels": False}, "Because the<loc_100><loc_100><loc_500><loc_999> is red. Answer: red</s>"),
        ({"direct_task": True}, "Answer: red</s>"),
    ],
)
def test_targets_follow_the_papers_templates(settings, expected):
    processor = make_processor(**settings)
    labels = processor(PHOTO, "What colour?", "red", "the [cup](20, 10, 100, 103) is red")["labels"]
    assert processor.tokenizer.decode(labels[0]) == expected


def test_unlabelled_boxes_are_read_back_in_the_notation():
    processor = make_processor(use_box_labels=False)
    labels = processor(PHOTO, "Why?", "red", "the [cup](20, 10, 100, 50) is red")["labels"]
    assert read_back(processor, labels, [(100, 200)])[0]["explanation"] == "the [](20, 10, 100, 50) is red"


def test_a_padded_batch_reads_back_as_written():
    batch = make_batch(PROCESSOR)
    results = read_back(PROCESSOR, batch.labels.tolist(), torch.tensor(SIZES))
    assert [(r["answer"], r["explanation"]) for r in results] == list(zip(ANSWERS, EXPLANATIONS, strict=True))


def test_typed_special_tokens_stay_text():
    question = "Is <loc_5> or </s> a <label>, [really] (1, 2)?"
    ids = PROCESSOR(PHOTO, question)["input_ids"][0][1:-1]
    assert not set(ids) & set(PROCESSOR.tokenizer.added_tokens_decoder)
    assert PROCESSOR.tokenizer.decode(ids) == " " + question


def test_one_photo_serves_several_questions():
    photo = make_photos()[0]
    shared, repeated = (PROCESSOR(images, QUESTIONS, return_tensors="pt") for images in (photo, [photo] * 3))
    assert all(torch.equal(shared[name], repeated[name]) for name in repeated)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"explanation": "[a](1, 2, 3)"}, "four numbers"),
        ({"explanation": "[a](1, 2, 3, nan)"}, "finite"),
        ({"explanation": "[a](50, 20, 10, 40)"}, "reversed corners"),
        ({"explanation": "[a](300, 20, 310, 40)"}, "outside the photo"),
        ({"explanation": "[a](50, 60, 700, 900)"}, "outside the photo"),
        ({"explanation": "[a](0.1, 0.2, 0.5, 0.9)"}, "fractions"),
        ({"explanation": "[](1, 2, 3, 4)"}, "no label"),
        ({"explanation": "it is. Answer: red"}, "separator"),
        ({"answer": None, "explanation": "so"}, "needs its answer"),
        ({"answer": " "}, "answer must be text"),
        ({"text": ""}, "question must be text"),
        ({"answer": ["a", "b"]}, "1 questions but 2 answers"),
    ],
)
def test_bad_examples_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        PROCESSOR(**{"images": PHOTO, "text": "Why?", "answer": "red", **arguments})


def test_links_and_stray_brackets_are_not_regions():
    assert find_regions("see [this](page), [a [b](1, 2, 3.5, 4) ]") == [Region("b", (1, 2, 3.5, 4))]


def test_output_that_was_cut_off_is_refused():
    labels = make_batch(PROCESSOR).labels[:1, :6].tolist()
    with pytest.raises(ValueError, match="stopped before its end"):
        read_back(PROCESSOR, labels, SIZES[:1])


def test_output_in_the_other_order_is_refused():
    with pytest.raises(ValueError, match="does not follow the beta template"):
        read_back(PROCESSOR, make_batch(PROCESSORS["alpha"]).labels[:1].tolist(), SIZES[:1])


def test_scores_on_a_worked_case():
    labels = PROCESSOR(PHOTO, "Why?", "dark red", "[cup](20, 10, 100, 60)", return_tensors="pt").labels[0]
    probabilities = torch.nn.functional.one_hot(labels, len(PROCESSOR.tokenizer)).float()
    x1 = 3  # after "Because", the marker and "cup". The box is 400 bins wide, so 40 are tolerated.
    probabilities[x1, labels[x1] + torch.tensor([0, 40, 41])] = torch.tensor([0.4, 0.2, 0.4])
    probabilities[-3:, 7] = torch.tensor([1.0, 0.25, 1.0])  # rivals of "dark", "red" and the end
    (result,) = PROCESSOR.post_process_explanations([[2, *labels]], [(100, 200)], probabilities.log()[None])
    assert result["score"] == pytest.approx(0.5 * 0.8 * 0.5)
    assert result["regions"][0]["score"] == pytest.approx((0.6 + 3) / 4)


def test_pixels_are_the_squashed_and_normalised_photo():
    photo = make_photos()[0]
    resized = np.asarray(photo.resize((8, 8), Image.Resampling.BICUBIC)) / 255
    expected = (resized - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(PROCESSOR(photo, "Why?")["pixel_values"][0], expected.transpose(2, 0, 1), atol=1e-5)


def test_a_rotated_photo_gives_the_upright_ones_pixels_and_labels(tmp_path):
    upright, exif = make_photos()[0], Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "turned.png", exif=exif)
    expected = make_batch(PROCESSOR, slice(0, 1))
    for source in (path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes())), np.array(upright)):
        actual = PROCESSOR(source, QUESTIONS[0], ANSWERS[0], EXPLANATIONS[0], return_tensors="pt")
        assert all(torch.equal(actual[name], expected[name]) for name in expected)
        assert photo_size(source) == SIZES[0]
    photo = Image.open(path)
    for _ in range(2):
        assert torch.equal(PROCESSOR(photo, "Why?", return_tensors="pt").pixel_values, expected.pixel_values)
        assert (photo.height, photo.width) == SIZES[0]  # what users pass as target_sizes


@pytest.mark.parametrize(
    ("photo", "pixel"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("I;16", (2, 2), 0x8000), (128, 128, 128)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), (255, 0, 0)),
        (np.full((5, 6), 77, np.uint8), (77, 77, 77)),
    ],
)
def test_other_colour_modes(photo, pixel):
    assert load_photo(photo).getpixel((0, 0)) == pixel


def test_unreadable_photos_are_named(tmp_path):
    make_photos()[0].save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:-200])
    for source in (path, tmp_path / "missing.jpg"):
        with pytest.raises(OSError, match=f"cannot read the photo .*{source.name}"):
            load_photo(source)


def test_a_question_longer_than_the_model_reads_is_an_error():
    model, processor = make_model()
    with pytest.raises(ValueError, match="reads at most 160"):
        model.generate(**processor(PHOTO, "is " * 200, return_tensors="pt"))
