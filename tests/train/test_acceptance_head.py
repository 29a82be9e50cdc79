import json
import math

import pytest
import torch
from helpers import tiny
from helpers.scripted import Scripted

import draftsmith
from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.shards import Example
from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.engine.request import Request, RoundStats
from draftsmith.eval.acceptance_head import acceptance_head_figures
from draftsmith.train.acceptance_head_task import AcceptanceHeadTask


def constant_head(probability, looks_ahead=False, weight=1.0):
    head = AcceptanceHead(1, 0, looks_ahead, weight)
    head.proj.bias.data.fill_(math.log(probability / (1 - probability)))
    return head


def test_the_weighted_loss_by_hand_and_the_probability_that_undoes_its_weight():
    head = constant_head(0.2, weight=6.0)
    states = torch.zeros(1, 1)
    loss = head.loss(states, accepted=torch.tensor([0.6]))
    assert loss.item() == pytest.approx(-(0.6 * math.log(0.2) + 6 * 0.4 * math.log(0.8)))
    # 0.2 = 0.6 / (0.6 + 6 * 0.4) is the optimum.
    assert torch.autograd.grad(loss, head.proj.bias)[0].item() == pytest.approx(0, abs=1e-6)
    assert head.acceptance_prob(states).item() == pytest.approx(0.6)


@pytest.mark.parametrize("forecast", ["sampled", "greedy"])
def test_the_state_that_has_read_a_draft_is_labelled_with_that_drafts_acceptance(forecast):
    target = tiny.model()
    draft = tiny.noisy_copy(target)
    drafter = tiny.draft_model(draft)
    read = []
    drafter.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].token_ids[0]))
    task = AcceptanceHeadTask(drafter, tiny.wrap(target), TrainSettings(forecast=forecast, true_tokens=0.3))
    example = Example(tiny.ragged_prompts([200])[0], [False] * 20 + [True] * 180)
    states, labels = task.labelled_hidden_states(task.make_batch([example]))
    clean, mixed = read
    assert torch.equal(mixed[:20], clean[:20]) and len(labels) == pytest.approx(0.7 * 180, abs=20)

    after_mixed = draft.model(mixed[None]).last_hidden_state[0]
    positions = torch.cdist(states, after_mixed).argmin(-1)
    torch.testing.assert_close(states, after_mixed[positions])
    assert set((mixed != clean).nonzero()[:, 0].tolist()) <= set(positions.tolist())
    p, q = (model(clean[None]).logits[0, positions - 1].softmax(-1) for model in (target, draft))
    drafts = mixed[positions, None]
    if forecast == "greedy":
        assert torch.equal(drafts[:, 0], q.argmax(-1))
        assert labels.tolist() == (p.argmax(-1) == q.argmax(-1)).tolist()
    else:
        assert (drafts[:, 0] != q.argmax(-1)).any()
        torch.testing.assert_close(labels, (p / q).gather(1, drafts)[:, 0].clamp(max=1))


# If each draft is accepted with probability 0.8, one to four risk a rejection with 0.2, 0.36, 0.49 and 0.59.
@pytest.mark.parametrize(
    ("looks_ahead", "risk", "drafts"),
    [(True, 0.1, 1), (True, 0.4, 3), (False, 0.1, 2), (False, 0.4, 4), (False, 0.9, 6)],
)
def test_a_chain_stops_once_a_rejection_is_likelier_than_the_threshold(looks_ahead, risk, drafts):
    target = tiny.model()
    drafter = Scripted([3, *tiny.reference_greedy(target, [3], 30)], tiny.VOCAB)
    drafter.acceptance_head = constant_head(0.8, looks_ahead)
    (output,) = tiny.engine(tiny.wrap(target), drafter, f"chain:6,risk={risk}").generate([Request([3], 20)])
    assert {stats.num_drafted for stats in output.rounds} == {drafts}
    assert output.rounds[0].acceptance_probs == pytest.approx([0.8] * (drafts - (not looks_ahead)))


def test_auc_and_calibration_by_hand():
    rounds = [
        RoundStats(2, 3, 3, 2, (0.9, 0.5, 0.7)),
        RoundStats(0, 1, 2, 0, (0.1,)),
        RoundStats(1, 2, 2, 1, (0.9,)),
    ]
    figures = acceptance_head_figures(rounds)
    # Accepted: 0.9, 0.5, 0.9. Rejected: 0.7, 0.1. Five of the six pairs are in order.
    assert figures.drafts == 5
    assert figures.auc == pytest.approx(5 / 6)
    assert figures.calibration_error == pytest.approx((0.1 + 0.5 + 0.7 + 2 * 0.1) / 5)


def test_the_recipe_chooses_its_threshold_and_reports_it_beside_the_other_stops(job):
    run = draftsmith.run("specdec++", **job(eval__max_new_tokens=10, eval__tuning_rows=2))
    report = json.loads((run / "report/report.json").read_text())
    page = (run / "report/report.md").read_text()
    speeds = report["tuning"]["tokens_per_second"]
    for policy, mark in ((report["policy"], "risk"), (report["rivals"]["confidence"]["policy"], "confidence")):
        assert policy == max((name for name in speeds if mark in name), key=speeds.get)
    assert "," not in report["rivals"]["fixed length"]["policy"]
    assert json.loads((run / "drafter/draftsmith.json").read_text())["policy"] == report["policy"]
    assert report["overall"]["wasted_drafts"] == 1 - report["overall"]["accepted"] / report["overall"]["drafted"]
    assert report["forecasts"]["drafts"] > 0 and "AUC" in page and report["lossless"]["mismatches"] == 0


def test_a_head_is_left_out_when_its_drafter_is_trained_further(job, tmp_path, caplog):
    first = draftsmith.train_drafter("specdec++", **job(eval__policy="chain:3,risk=0.5", eval__rivals={}))
    run = draftsmith.train_drafter("online", **job(draft=first / "drafter", out=tmp_path / "b", eval__policy=None))
    record = json.loads((run / "drafter/draftsmith.json").read_text())
    assert record["has_acceptance_head"] is False
    assert record["policy"] is None
    assert "left out" in caplog.text
