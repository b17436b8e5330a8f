"""The start from Florence-2, against a small one with random weights."""

import pytest
import torch
from helpers import QUESTIONS, make_batch, make_tokenizer, write_examples
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel, Florence2Config, Florence2ForConditionalGeneration

import msgen
from msgen_cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")

SIZE, IMAGE_TOKENS = 32, 4 * 4 + 1


@pytest.fixture(scope="module")
def donor(tmp_path_factory):
    """Its vocabulary is laid out as the published one's: words, task tokens, coordinates, more task tokens."""
    tokenizer, folder = make_tokenizer(), tmp_path_factory.mktemp("florence")
    tokenizer.add_tokens(["<od>", "</od>", *(f"<loc_{index}>" for index in range(1000)), "<cap>", "<image>"], True)
    stages = {"depths": [1, 1], "patch_size": [7, 3], "patch_stride": [4, 2], "patch_padding": [3, 1]}
    widths = {"embed_dim": [8, 16], "num_heads": [2, 2], "num_groups": [2, 2], "projection_dim": 32}
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    text = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    config = Florence2Config(
        vision_config={**stages, **widths, "patch_prenorm": [False, True], "window_size": 2},
        text_config={**text, "model_type": "bart", "d_model": 32, "vocab_size": len(tokenizer) + 5},
        image_token_id=len(tokenizer) - 1,
    )
    torch.manual_seed(0)
    stock = Florence2ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for value in stock.parameters():
            value += 0.2 * torch.randn_like(value)
    for part in (stock, tokenizer):
        part.save_pretrained(folder)
    return folder, stock, tokenizer


@pytest.mark.parametrize("settings", [{}, {"recipe": "paper"}, {"use_pointer": False}], ids=str)
def test_words_and_coordinates_have_the_donors_logits_before_and_after_saving(donor, settings, tmp_path):
    folder, stock, tokenizer = donor
    model, processor = msgen.from_florence(folder, image_size=SIZE, use_box_labels=False, **settings)
    batch = make_batch(processor)
    # The id in the donor's vocabulary of each of ours. The marker, which it lacks, is not used without labels.
    theirs = torch.tensor(
        [
            tokenizer.get_vocab().get(token, -1)
            for token in processor.tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
        ]
    )
    shifted = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    assert (shifted >= model.config.coordinate_token_id).any()
    expected = stock(
        input_ids=torch.nn.functional.pad(
            theirs[batch["input_ids"]], (IMAGE_TOKENS, 0), value=stock.config.image_token_id
        ),
        attention_mask=torch.nn.functional.pad(batch["attention_mask"], (IMAGE_TOKENS, 0), value=1),
        pixel_values=batch["pixel_values"],
        decoder_input_ids=theirs[shifted],
    ).logits[..., theirs[theirs >= 0]]
    for copy in range(3):
        assert_close(model(**batch).logits[..., theirs >= 0], expected, atol=2e-4, rtol=1e-4)
        model.save_pretrained(tmp_path / str(copy))
        model = AutoModel.from_pretrained(tmp_path / str(copy))


def test_an_adapter_on_it_keeps_its_base_in_the_output(donor, tmp_path):
    flags = ["--train_file", str(write_examples(tmp_path)), "--output_dir", str(tmp_path / "run"), "--max_steps", "2"]
    flags += ["--use_peft", "--use_cpu", "--config_overrides", f"image_size={SIZE}"]
    assert main(["train", "--florence_name_or_path", str(donor[0]), *flags]) == 0
    vqa, base = msgen.load(tmp_path / "run"), AutoModel.from_pretrained(tmp_path / "run/base")
    assert not vqa.model.encoder.layers[0].fc1.weight.cpu().equal(base.encoder.layers[0].fc1.weight)
    assert vqa(tmp_path / "0-0.png", QUESTIONS[0], max_new_tokens=20, num_beams=2)["answer"]


def test_what_does_not_fit_is_refused(donor, tmp_path):
    folder, stock, tokenizer = donor
    with pytest.raises(Exception, match="more patches than Florence-2 has positions"):
        msgen.from_florence(folder, image_size=256)
    for part in (stock, tokenizer):
        part.save_pretrained(tmp_path)
    weights = {
        name.replace("convs", "stem"): value.clone() for name, value in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="not in Transformers' own format"):
        msgen.from_florence(tmp_path, image_size=SIZE)
