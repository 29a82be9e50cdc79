"""An engine that changes its policy as the live batch grows and shrinks."""

import pytest
import tiny

from draftsmith import DraftsmithError
from draftsmith.config.recipe import DecodingSettings
from draftsmith.engine.engine import Engine, Request
from draftsmith.engine.speculative_config import parse_schedule
from draftsmith.tune.calibration import CalibrationSet

TABLE = "tree:6,depth=2+chain:1@2+none@3"
# Three rows are live at first, and a fourth takes the first free place. Then two are left, and then one.
LIMITS = (7, 40, 11, 21)


def decode(target, drafter, policy):
    requests = [Request(prompt, limit) for prompt, limit in zip(tiny.ragged_prompts(), LIMITS, strict=False)]
    return Engine(
        target, (), CalibrationSet(target, None, DecodingSettings()).strategy(drafter, policy), drafter, 3
    ).generate(requests)


@pytest.mark.parametrize("family", ["standalone", "eagle3", "kangaroo", "hydra", "dflash"])
def test_it_follows_the_table_and_the_output_stays_the_targets(family):
    target = tiny.wrap(tiny.model())
    drafter = tiny.standalone(tiny.noisy_copy(target.model)) if family == "standalone" else tiny.grown(family, target)
    replies = decode(target, drafter.eval(), TABLE)
    for reply in replies:
        assert reply.token_ids == tiny.stock_greedy(target.model, reply.request.prompt, reply.request.max_new_tokens)
    drafted = [counts.drafted for counts in replies[1].rounds]
    assert drafted == sorted(drafted) and set(drafted) == {0, 1, 6}


def test_a_draft_model_rests_while_nothing_is_drafted_and_then_catches_up(monkeypatch):
    target, drafter, passes = tiny.wrap(tiny.model()), tiny.standalone(tiny.model()), []
    step = drafter.draft.step
    monkeypatch.setattr(drafter.draft, "step", lambda *given, **named: passes.append(1) or step(*given, **named))
    decode(target, drafter, "none")
    assert len(passes) <= len(LIMITS)  # prefills alone
    rounds = [counts for reply in decode(target, drafter, "chain:3+none@3") for counts in reply.rounds]
    # It has the target's weights, so it is always right unless its cache has a gap.
    assert sum(counts.accepted for counts in rounds) == sum(counts.judged for counts in rounds) > 20


@pytest.mark.parametrize("text", ["chain:2@2", "chain:2+none", "chain:2+none@4+chain:1@3", "chain:2+none@x"])
def test_a_table_that_does_not_rise_from_one_row_is_refused(text):
    with pytest.raises(DraftsmithError, match="rising number of rows"):
        parse_schedule(text)
