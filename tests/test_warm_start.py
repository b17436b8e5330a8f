"""The real donors, downloaded by name, against stock Transformers."""

import pytest
import torch
from helpers import make_photos
from torch.testing import assert_close
from transformers import AutoTokenizer, BartForConditionalGeneration, ResNetModel

import msgen
from modeling_msgen import MSGeNConfig


@pytest.fixture(scope="module", params=["default", "paper"])
def started(request):
    model, processor = msgen.warm_start(recipe=request.param, image_size=64)
    return model.eval(), processor, processor(make_photos()[0], "What is on the table?", return_tensors="pt")


@torch.no_grad()
def test_the_model_starts_with_barts_logits(started):
    model, processor, inputs = started
    bart = BartForConditionalGeneration.from_pretrained("facebook/bart-base")
    encoded = model.encoder(**inputs)
    # BART adds its text positions to whatever it is given; take them off the patches beforehand.
    positions = bart.model.encoder.embed_positions.weight[2:]
    text = bart.model.shared(inputs.input_ids) + positions[: inputs.input_ids.shape[1]]
    embeds = torch.cat([encoded.patch_features, text], dim=1)
    ids = torch.tensor([[2, *processor.tokenizer.encode("Because a cup is there")]])
    expected = bart(inputs_embeds=embeds - positions[: embeds.shape[1]], decoder_input_ids=ids).logits
    for training in (False, True):  # whichever head the Selector takes, and any mixture
        model.selector.train(training)
        assert_close(model(**inputs, decoder_input_ids=ids).logits[..., :50265], expected, atol=2e-3, rtol=1e-3)


@torch.no_grad()
def test_the_backbone_is_the_resnets_first_three_stages(started):
    model, _, inputs = started
    stock = ResNetModel.from_pretrained("microsoft/resnet-50")(inputs.pixel_values, output_hidden_states=True)
    backbone = model.encoder.vision.train().backbone  # the statistics stay frozen
    assert_close(backbone(inputs.pixel_values).feature_maps[-1], stock.hidden_states[3])


def test_the_vocabulary_is_barts_then_the_added_tokens(started):
    model, processor, _ = started
    vocabulary = processor.tokenizer.get_vocab()
    assert AutoTokenizer.from_pretrained("facebook/bart-base").get_vocab().items() <= vocabulary.items()
    first = model.config.coordinate_token_id
    assert [vocabulary[f"<loc_{index}>"] for index in range(1000)] == list(range(first, first + 1000))
    for name in ("vocab_size", "template_token_ids", "special_token_ids", "d_model", "encoder_layers"):
        assert getattr(MSGeNConfig(), name) == getattr(model.config, name)


def test_wrong_donors_and_settings_are_refused():
    with pytest.raises(ValueError, match="expected a bart checkpoint"):
        msgen.warm_start("microsoft/resnet-50")
    with pytest.raises(ValueError, match="come from the donors and cannot be chosen: d_model"):
        msgen.warm_start(d_model=96)
