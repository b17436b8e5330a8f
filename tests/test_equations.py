"""Each equation of the paper's section 3 against a plain version, written with loops over one unpadded example."""

import itertools
import math

import pytest
import torch
from helpers import TWO_STAGES, VARIANTS, make_batch, make_model
from scipy import stats
from torch.testing import assert_close

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA

FIRST = slice(0, 1)


def close(actual, expected):
    assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def linear(layer, x):
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def norm(layer, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * layer.weight + layer.bias


def attention(block, x, memory, bias=lambda head, i, j: 0.0):
    q, k, v = linear(block.q_proj, x), linear(block.k_proj, memory), linear(block.v_proj, memory)
    size = x.shape[-1] // 4
    result = torch.zeros_like(x)
    for head, i in itertools.product(range(4), range(len(x))):
        part = slice(head * size, (head + 1) * size)
        w = torch.tensor([float(bias(head, i, j)) for j in range(len(memory))])
        weights = torch.exp(k[:, part] @ q[i, part] / math.sqrt(size) + w)
        result[i, part] = weights / weights.sum() @ v[:, part]
    return linear(block.out_proj, result)


def feed_forward(layer, x):
    return norm(layer.final_layer_norm, x + linear(layer.fc2, torch.nn.functional.gelu(linear(layer.fc1, x))))


def embed(model, ids):
    return torch.cat([model.encoder.embed_tokens.weight, model.encoder.embed_added.rows.weight])[ids]


def output_layer(model, z):
    return torch.cat([linear(part, z) for part in (model.lm_head, model.marker_head, model.coordinate_head.rows)], -1)


def speaker(model, s):
    return linear(model.speaker.fc2, linear(model.speaker.fc1, s).clamp(min=0))


def pointer(model, s, patches):
    a = torch.softmax(patches @ s, 0)
    network = model.pointer.feed_forward
    return linear(network.fc2, linear(network.fc1, torch.cat([s, patches.T @ a])).clamp(min=0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["sdpa", "eager"])
def paper(request):
    model, processor = make_model(recipe="paper", label_smoothing=0.0)
    model.set_attn_implementation(request.param)
    batch = make_batch(processor, FIRST)
    encoded = model.encoder(batch.input_ids, batch.pixel_values)
    return model, batch, encoded, model(**batch, output_hidden_states=True)


def test_patch_features_are_the_flattened_map_with_positions(paper):
    model, batch, encoded, _ = paper
    vision = model.encoder.vision
    feature_map = vision.backbone(batch.pixel_values).feature_maps[-1][0]
    assert feature_map.shape[1:] == (4, 4)
    patches = torch.stack([feature_map[:, row, column] for row in range(4) for column in range(4)])
    expected = norm(vision.positions.layer_norm, linear(vision.projections[0], patches)) + vision.positions.table
    close(encoded.patch_features[0], expected)


def test_equation_1_fusion_with_relative_bias(paper):
    model, batch, encoded, _ = paper
    encoder, ids = model.encoder, batch.input_ids[0]
    text = embed(model, ids) + encoder.embed_positions.weight[: len(ids)]
    x = norm(encoder.layernorm_embedding, torch.cat([encoded.patch_features[0], text]))
    for layer in encoder.layers:

        def w(head, i, j, layer=layer):
            if i >= 16 or j >= 16:
                return 0.0
            return layer.relative_bias.view(4, 7, 7)[head, i // 4 - j // 4 + 3, i % 4 - j % 4 + 3]

        x = feed_forward(layer, norm(layer.self_attn_layer_norm, x + attention(layer.self_attn, x, x, w)))
    close(encoded.last_hidden_state[0], x)


def test_equation_2_reasoner(paper):
    model, batch, encoded, output = paper
    ids = torch.tensor([model.config.decoder_start_token_id, *batch.labels[0, :-1]])
    y = norm(model.decoder.layernorm_embedding, embed(model, ids) + model.decoder.embed_positions.weight[: len(ids)])
    for layer in model.decoder.layers:
        past_only = attention(layer.self_attn, y, y, lambda head, i, j: 0.0 if j <= i else -math.inf)
        y = norm(layer.self_attn_layer_norm, y + past_only)
        y = norm(layer.encoder_attn_layer_norm, y + attention(layer.encoder_attn, y, encoded.last_hidden_state[0]))
        y = feed_forward(layer, y)
    close(output.decoder_hidden_states[-1][0], y)


def test_equations_3_and_5_to_8_at_inference(paper):
    model, _, encoded, output = paper
    chosen = set()
    for i, s in enumerate(output.decoder_hidden_states[-1][0]):
        pi = torch.sigmoid(s @ model.selector.projection.weight[0])
        close(output.selector_logits[0, i].sigmoid(), pi)
        chosen.add(bool(pi > 0.5))
        z = speaker(model, s) if pi > 0.5 else pointer(model, s, encoded.patch_features[0])
        close(output.logits[0, i], output_layer(model, z))
    assert chosen == {True, False}


def test_equation_8_mixes_the_heads_in_training(paper):
    model, batch, encoded, output = paper
    drawn = []
    model.selector.register_forward_hook(lambda module, args, result: drawn.extend(result[1][0]))
    logits = model.train()(**batch).logits[0]
    assert all(0 < pi < 1 for pi in drawn)
    for i, (pi, s) in enumerate(zip(drawn, output.decoder_hidden_states[-1][0], strict=True)):
        z = pi * speaker(model, s) + (1 - pi) * pointer(model, s, encoded.patch_features[0])
        close(logits[i], output_layer(model, z))


@pytest.mark.parametrize("tau", [0.3, 1.0, 2.0])
def test_equation_4_is_distributed_as_gumbel_sigmoid(tau):
    model, _ = make_model(gumbel_temperature=tau)
    logits, pi = model.selector.double().train()(torch.randn(32).double().expand(20_000, -1))
    first, second = (torch.tensor(stats.gumbel_r.rvs(size=20_000, random_state=seed)) for seed in (1, 2))
    numerator = torch.exp((logits + first) / tau)
    assert stats.ks_2samp(pi, numerator / (numerator + torch.exp(second / tau))).statistic < 0.02


def test_the_sequence_loss_reaches_the_selector_through_the_sample():
    model, processor = make_model(recipe="paper")
    with torch.enable_grad():
        model.train()(**make_batch(processor)).logits.square().mean().backward()
    assert model.selector.projection.weight.grad.abs().sum() > 0


def test_without_pi_the_speaker_writes_everything():
    model, processor = make_model(recipe="paper", use_pointer=False)
    assert not any("selector" in name or "pointer" in name for name in model.state_dict())
    output = model(**make_batch(processor), output_hidden_states=True)
    close(output.logits, output_layer(model, speaker(model, output.decoder_hidden_states[-1])))


def paper_loss(config, labels, output):
    total, count = 0.0, 0
    for row, i in itertools.product(*map(range, labels.shape)):
        if (y := labels[row, i]) == -100:
            continue
        log_p, is_word = output.logits[row, i].log_softmax(0), y < config.coordinate_token_id
        w = config.word_loss_weight if is_word else config.coordinate_loss_weight
        total -= w * ((1 - config.label_smoothing) * log_p[y] + config.label_smoothing * log_p.mean())
        pi = output.selector_logits[row, i].double().sigmoid()
        total -= math.log(pi if is_word else 1 - pi)
        count += 1
    return total / count


@pytest.mark.parametrize(("smoothing", "word", "coordinate"), [(0.0, 1, 1), (0.1, 1, 1), (0.2, 0.5, 3)])
def test_equations_9_to_11(smoothing, word, coordinate):
    settings = {"label_smoothing": smoothing, "word_loss_weight": word, "coordinate_loss_weight": coordinate}
    model, processor = make_model(recipe="paper", **settings)
    batch = make_batch(processor)
    output = model.train()(**batch)
    close(output.loss, paper_loss(model.config, batch.labels, output))


def test_attention_loss_against_counted_bins():
    model, processor = make_model(attention_loss_weight=0.7, use_box_prior=False, vision_config=TWO_STAGES)
    batch = make_batch(processor)
    output = model(**batch)
    is_coordinate = batch.labels >= model.config.coordinate_token_id
    boxes = (batch.labels[is_coordinate] - model.config.coordinate_token_id).view(-1, 4)
    extra = 0.0
    for (x1, y1, x2, y2), scores in zip(boxes, output.pointer_scores[is_coordinate].view(3, 4, 64), strict=True):
        canvas = torch.zeros(1000, 1000)
        canvas[y1 : y2 + 1, x1 : x2 + 1] = 1
        extra -= (canvas.view(8, 125, 8, 125).sum((1, 3)).flatten() / canvas.sum() * scores.log_softmax(-1)).sum()
    close(output.loss, paper_loss(model.config, batch.labels, output) + 0.7 * extra / (batch.labels != -100).sum())


@pytest.mark.parametrize(("corner", "edge"), [(0, 250), (1, 500), (2, 625), (3, 750)])
def test_the_box_prior_peaks_at_the_edges_of_the_attended_patches(corner, edge):
    prior = make_model(lively=False)[0].pointer.box_prior
    prior.readout.bias[corner] = 50
    scores = torch.full((8, 8), -50.0)
    scores[4:6, 2:5] = 0
    assert abs(prior(torch.randn(32), scores.flatten())[0].argmax() + 0.5 - edge) <= 1


def test_the_box_priors_edge_loss_on_worked_cases():
    model, processor = make_model(lively=False, attention_loss_weight=0)
    batch = make_batch(processor)
    for bias, cost in [(0, 4 * math.log(4)), (math.log(5), 4 * math.log(8) - math.log(5))]:
        model.pointer.box_prior.readout.bias[2] = bias
        output = model(**batch)
        close(output.loss, paper_loss(model.config, batch.labels, output) + 3 * cost / (batch.labels != -100).sum())


def test_fourier_rows_of_near_bins_are_alike():
    model, _ = make_model(lively=False)
    rows = model.encoder.embed(model.config.coordinate_token_id + torch.tensor([500, 501, 520, 800]))
    near, middle, far = (rows[1:] - rows[0]).norm(dim=-1)
    assert 0 < 10 * near < middle < far


@pytest.mark.parametrize("variant", VARIANTS)
def test_accumulated_batches_give_the_gradient_of_one_large_batch(variant):
    model, processor = make_model(**VARIANTS[variant])  # in eval mode: no Gumbel noise
    whole = make_batch(processor)
    parameters = list(model.parameters())
    with torch.enable_grad():
        expected = torch.autograd.grad(model(**whole).loss, parameters)
        count = (whole.labels != -100).sum()
        for row in range(3):
            model(**make_batch(processor, slice(row, row + 1)), num_items_in_batch=count).loss.backward()
    close([value.grad for value in parameters], list(expected))


def test_gradient_checkpointing_gives_the_same_gradients():
    gradients = []
    for checkpointing in (False, True):
        model, processor = make_model(dropout=0.1)
        if checkpointing:
            model.gradient_checkpointing_enable()
        with torch.enable_grad():
            model.train()(**make_batch(processor)).loss.backward()
        gradients.append([value.grad for value in model.parameters()])
    close(*gradients)


def test_the_default_config_has_the_papers_sizes():
    with torch.device("meta"):
        model = MSGeNForExplainedVQA(MSGeNConfig())
    for stack in (model.encoder, model.decoder):
        assert [(layer.fc1.weight.shape, layer.self_attn.num_heads) for layer in stack.layers] == [
            ((3072, 768), 12)
        ] * 6
    assert model.encoder.vision.positions.table.shape == (24 * 24, 768)
    assert (model.config.coordinate_token_id, model.config.num_bins, model.config.order) == (50266, 1000, "beta")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "paper", "attention_loss_weight": 1.0}, "adds nothing to the paper"),
        ({"recipe": "paper", "vision_config": TWO_STAGES}, "more than one ResNet stage"),
        ({"order": "gamma"}, "order must be"),
        ({"image_size": 100}, "multiple of 16"),
        ({"d_model": 100}, "attention heads"),
        ({"vocab_size": 500}, "must count the words"),
    ],
)
def test_contradictory_configs_are_refused(settings, message):
    with pytest.raises(Exception, match=message):
        MSGeNConfig(**settings)


@pytest.mark.parametrize("checkpointed", [False, True])
@torch.enable_grad()
def test_fusing_row_by_row_gives_the_same_loss_and_gradients(monkeypatch, checkpointed):
    model, processor = make_model()
    if checkpointed:
        model.gradient_checkpointing_enable()
    found = []
    for length in (10_000, 1):
        monkeypatch.setattr("modeling_msgen.layers_msgen.MIN_ROW_BY_ROW_LENGTH", length)
        model.zero_grad()
        torch.manual_seed(0)
        (loss := model.train()(**make_batch(processor)).loss).backward()
        found.append([loss, *(value.grad for value in model.encoder.parameters())])
    assert model.encoder.layers[0].relative_bias.grad.any()
    assert_close(*found, atol=1e-4, rtol=1e-3)


@torch.enable_grad()
def test_a_photo_that_is_encoded_once_trains_as_its_copies_do():
    model, processor = make_model()
    batch, found = make_batch(processor), []
    pixels = batch.pop("pixel_values")[[0, 0, 1]]
    for is_apart in (False, True):  # pixels that want a gradient are never merged
        model.zero_grad()
        model(**batch, pixel_values=pixels.clone().requires_grad_(is_apart)).loss.backward()
        found.append([value.grad for value in model.encoder.vision.parameters()])
    assert_close(*found, atol=1e-4, rtol=1e-3)
