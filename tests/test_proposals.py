"""Box proposals, against plain loops."""

import numpy as np
import pytest
import torch
from helpers import VARIANTS, make_batch, make_model
from scipy import stats
from torch.testing import assert_close

from modeling_msgen.loss_msgen import proposal_loss
from modeling_msgen.proposals_msgen import VOTE_SHARPNESS, Proposals, find_requests
from msgen.metrics import box_iou


def test_the_logits_are_a_mixture_of_whole_boxes():
    torch.manual_seed(0)
    proposals = Proposals(torch.randn(1, 5), torch.rand(1, 5, 4), 0.02 + 0.1 * torch.rand(1, 5, 4))
    bins = [100, 450, 700, 999]
    actual = proposals.logits(torch.tensor([bins]), 1000)[0].softmax(-1)
    weights = proposals.scores[0].softmax(0)
    for edge, written in enumerate(bins):
        centres, spreads = proposals.edges[0, :, edge, None], proposals.spreads[0, :, edge, None]
        bumps = torch.tensor(stats.t.pdf((torch.arange(1000) + 0.5) / 1000, 3, centres, spreads)).float()
        bumps /= bumps.sum(1, keepdim=True)
        assert_close(actual[edge], weights @ bumps, rtol=1e-3, atol=1e-8)
        weights = weights * bumps[:, written] / (weights @ bumps[:, written])


def test_the_first_edge_settles_which_of_two_objects_the_box_is_for():
    boxes = torch.tensor([[[100, 200, 300, 400], [600, 500, 900, 800]]])
    proposals = Proposals(torch.tensor([[0.5, 0.0]]), (boxes + 0.5) / 1000, torch.full((1, 2, 4), 0.01))
    for box in boxes[0]:
        assert proposals.logits(box[None], 1000)[0].argmax(-1).tolist() == [100, *box[1:].tolist()]


def greedy_box(proposals):
    bins = torch.zeros(1, 4, dtype=torch.long)
    for edge in range(4):
        bins[:, edge] = proposals.logits(bins, 1000)[:, edge].argmax(-1)
    return bins[0].tolist()


def test_many_unsure_patches_outvote_a_sure_one():
    torch.manual_seed(0)
    whole, part = torch.tensor([0.1, 0.2, 0.9, 0.8]), torch.tensor([0.7, 0.3, 0.8, 0.4])
    edges = torch.cat([part[None], whole + 0.03 * torch.randn(200, 4)])[None]
    scores = torch.tensor([[0.3] + [0.7 / 200] * 200]).log()
    proposals = Proposals(scores, edges, torch.tensor([0.005] + [0.05] * 200)[None, :, None].expand(1, -1, 4))
    assert greedy_box(proposals) == pytest.approx((1000 * part).tolist(), abs=2)
    assert greedy_box(proposals.voted()) == pytest.approx((1000 * whole).tolist(), abs=20)


@pytest.mark.parametrize("autocast", [False, True])
def test_voting_against_a_plain_loop(autocast):
    torch.manual_seed(0)
    corners = 0.5 * torch.rand(1, 7, 2)
    edges = torch.cat([corners, corners + 0.1 + 0.4 * torch.rand(1, 7, 2)], dim=-1)
    proposals = Proposals(-torch.arange(7.0)[None] / 3, edges, 0.01 + 0.1 * torch.rand(1, 7, 4))
    with torch.autocast("cpu", enabled=autocast):
        voted = proposals.voted()
    chances = proposals.scores[0].softmax(0).numpy()
    for index, overlaps in enumerate(box_iou(edges[0].tolist(), edges[0].tolist())):
        weights = (chances * overlaps**2)[:, None] / proposals.spreads[0].numpy() ** 2
        assert voted.edges[0, index].tolist() == pytest.approx(np.average(edges[0], 0, weights), abs=1e-5)
        assert (voted.scores[0, index] / VOTE_SHARPNESS).exp().item() == pytest.approx(chances @ overlaps, abs=1e-5)


def test_voting_survives_proposals_without_area():
    edges = torch.tensor([[[0.6, 0.6, 0.4, 0.4], [1.2, 1.2, 1.5, 1.5], [0.1, 0.1, 0.3, 0.3]]]) + 0.0005
    proposals = Proposals(torch.tensor([[5.0, 5.0, 0.0]]), edges, torch.full((1, 3, 4), 0.01))
    assert greedy_box(proposals.voted()) == [100, 100, 300, 300]


def test_the_loss_is_least_for_the_right_box_from_the_right_patches():
    config = make_model(vlm=True)[0].config
    bins = torch.tensor([[250, 0, 499, 124]])  # patches 2 and 3 of the first row
    scores = torch.zeros(1, 64).index_fill(1, torch.tensor([2, 3]), 30)
    right = Proposals(scores, ((bins + 0.5) / 1000).expand(1, 64, 4), torch.full((1, 64, 4), 0.01))
    best = proposal_loss(config, right, bins)
    assert best.item() == pytest.approx((4 * torch.tensor(0.01).log() + torch.tensor(2.0).log()).item(), abs=1e-3)
    assert proposal_loss(config, right._replace(scores=scores.roll(8)), bins) > best + 20
    assert proposal_loss(config, right._replace(edges=right.edges + 0.05), bins) > best + 10


def test_requests_on_a_worked_case():
    model, _ = make_model(vlm=True)
    config, embed = model.config, model.encoder.embed
    marker, first = config.marker_token_id, config.coordinate_token_id
    corner = [first, first, first + 249, first + 124]
    ids = torch.tensor([[9, marker, 50, 60, *corner, 70, marker, 80, first + 7], [9, 9, marker, 90] + [9] * 8])
    steps = torch.zeros_like(ids, dtype=torch.bool)
    steps[0, [3, 4, 5, 6, 11]] = steps[1, 3] = True
    requests = find_requests(config, ids, steps, embed)
    assert (requests.rows.tolist(), requests.starts.tolist()) == ([0, 0, 1], [3, 10, 3])
    assert (requests.step_box.tolist(), requests.step_edge.tolist()) == ([0, 0, 0, 0, 1, 2], [0, 1, 2, 3, 1, 0])
    assert requests.bins.tolist() == [[0, 0, 249, 124], [7, 0, 0, 0], [0, 0, 0, 0]]
    assert [cited.nonzero().flatten().tolist() for cited in requests.cited] == [[], [0, 1], []]
    assert_close(requests.labels, torch.stack([embed(torch.tensor(t)).mean(0) for t in ([50, 60], [80], [90])]))


@pytest.mark.filterwarnings("ignore:the length limit ended")
@pytest.mark.parametrize("variant", ["proposals", "vlm"])
def test_generation_scores_each_coordinate_as_training_does(variant):
    model, processor = make_model(**VARIANTS[variant], coordinate_smoothing=0, box_voting=False)
    batch, first = make_batch(processor, slice(0, 1)), model.config.coordinate_token_id
    target = batch.pop("labels")
    model.selector.register_forward_hook(lambda _, args, out: (-out[0].abs() - 1, 0 * out[1]))  # always point
    expected = model(**batch, labels=target).logits[0, :, first:]
    ids = model.prepare_decoder_input_ids_from_labels(target)
    steps = (target[0] >= first).nonzero().flatten().tolist()

    def follow(input_ids, scores):
        return torch.full_like(scores, -torch.inf).index_fill(1, target[0, input_ids.shape[1] - 1], 0)

    for start in (steps[4], steps[4] + 2):  # from before the second box, and from inside it
        options = {"output_logits": True, "return_dict_in_generate": True, "logits_processor": [follow]}
        output = model.generate(
            **batch, decoder_input_ids=ids[:, : start + 1], max_new_tokens=target.shape[1] - start, **options
        )
        for step in range(start, steps[-1] + 1):
            logits = output.logits[step - start][0, first:]
            legal = logits.isfinite()
            assert legal.sum() > 100
            assert_close(logits[legal].log_softmax(0), expected[step, legal].log_softmax(0), atol=1e-3, rtol=1e-3)


def test_stepping_by_hand_is_refused_since_it_would_hide_the_label():
    model, processor = make_model(vlm=True)
    batch = make_batch(processor, labels=False)
    output = model(**batch, decoder_input_ids=torch.tensor([[9]] * 3), use_cache=True)
    with pytest.raises(ValueError, match="read the whole output"):
        model(
            **batch, decoder_input_ids=torch.tensor([[9]] * 3), cache=output.get("cache", output.get("past_key_values"))
        )
