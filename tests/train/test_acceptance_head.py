import json
import math

import pytest
import tiny
import torch
from scripted import Scripted

import draftsmith
from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.shards import Example
from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.engine.engine import Request, RequestOutput, RoundStats
from draftsmith.eval.acceptance_head import judge_forecasts
from draftsmith.train.acceptance_head_task import AcceptanceHeadTask
from draftsmith.train.dataset import collate


def constant_head(chance, looks_ahead=False, weight=1.0):
    head = AcceptanceHead(1, 0, looks_ahead, weight)
    head.proj.bias.data.fill_(math.log(chance / (1 - chance)))
    return head


def test_the_weighted_loss_by_hand_and_the_chance_that_undoes_its_weight():
    head, states, accepted = constant_head(0.2, weight=6.0), torch.zeros(1, 1), torch.tensor([0.6])
    loss = head.loss(states, accepted)
    assert loss.item() == pytest.approx(-(0.6 * math.log(0.2) + 6 * 0.4 * math.log(0.8)))
    # 0.2 = 0.6 / (0.6 + 6 * 0.4) is the optimum.
    assert torch.autograd.grad(loss, head.proj.bias)[0].item() == pytest.approx(0, abs=1e-6)
    assert head.chance(states).item() == pytest.approx(0.6)


@pytest.mark.parametrize("forecast", ["sampled", "greedy"])
def test_the_state_that_has_read_a_draft_is_labelled_with_that_drafts_acceptance(forecast):
    stock = tiny.model()
    draft, tokens = tiny.noisy_copy(stock), tiny.ragged_prompts([200])[0]
    drafter, read = tiny.standalone(draft), []
    drafter.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].tokens[0]))
    task = AcceptanceHeadTask(drafter, tiny.wrap(stock), TrainSettings(forecast=forecast, true_tokens=0.3))
    states, labels = task.examples(**collate([Example(tokens, [False] * 20 + [True] * 180)]))
    clean, mixed = read
    assert torch.equal(mixed[:20], clean[:20]) and len(labels) == pytest.approx(0.7 * 180, abs=20)

    after_mixed = draft.model(mixed[None]).last_hidden_state[0]
    places = torch.cdist(states, after_mixed).argmin(-1)
    torch.testing.assert_close(states, after_mixed[places])
    assert set((mixed != clean).nonzero()[:, 0].tolist()) <= set(places.tolist())
    p, q = (model(clean[None]).logits[0, places - 1].softmax(-1) for model in (stock, draft))
    drafts = mixed[places, None]
    if forecast == "greedy":
        assert torch.equal(drafts[:, 0], q.argmax(-1))
        assert labels.tolist() == (p.argmax(-1) == q.argmax(-1)).tolist()
    else:
        assert (drafts[:, 0] != q.argmax(-1)).any()
        torch.testing.assert_close(labels, (p / q).gather(1, drafts)[:, 0].clamp(max=1))


# At 0.8 a draft, the chance of a rejection is 0.2, 0.36, 0.49 and 0.59 after one to four.
@pytest.mark.parametrize(
    ("looks_ahead", "risk", "drafts"),
    [(True, 0.1, 1), (True, 0.4, 3), (False, 0.1, 2), (False, 0.4, 4), (False, 0.9, 6)],
)
def test_a_chain_stops_once_a_rejection_is_likelier_than_the_threshold(looks_ahead, risk, drafts):
    stock = tiny.model()
    drafter = Scripted([3, *tiny.stock_greedy(stock, [3], 30)], tiny.VOCAB)
    drafter.acceptance_head = constant_head(0.8, looks_ahead)
    (reply,) = tiny.engine(tiny.wrap(stock), drafter, f"chain:6,risk={risk}").generate([Request([3], 20)])
    assert {counts.drafted for counts in reply.rounds} == {drafts}
    assert reply.rounds[0].forecasts == pytest.approx([0.8] * (drafts - (not looks_ahead)))


def test_auc_and_calibration_by_hand():
    rounds = [
        RoundStats(2, 3, 3, 2, (0.9, 0.5, 0.7)),
        RoundStats(0, 1, 2, 0, (0.1,)),
        RoundStats(1, 2, 2, 1, (0.9,)),
    ]
    figures = judge_forecasts([RequestOutput(0, Request([1], 9), rounds=rounds)])
    # Accepted: 0.9, 0.5, 0.9. Rejected: 0.7, 0.1. Five of the six pairs are in order.
    assert (figures["drafts"], figures["auc"]) == (5, pytest.approx(5 / 6))
    assert figures["calibration_error"] == pytest.approx((0.1 + 0.5 + 0.7 + 2 * 0.1) / 5)


def test_the_recipe_chooses_its_threshold_and_reports_it_beside_the_other_stops(job):
    run = draftsmith.run("specdec++", **job(eval__max_new_tokens=10, eval__tuning_rows=2))
    report, page = json.loads((run / "report/report.json").read_text()), (run / "report/report.md").read_text()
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
    assert (record["has_acceptance_head"], record["policy"]) == (False, None) and "so it is left out" in caplog.text
