"""A report's figures and verdict, for drafters whose every prediction is known."""

import json

import pytest
import torch
from helpers import tiny
from helpers.scripted import Scripted

import draftsmith
from draftsmith.config.recipe import EvalSettings
from draftsmith.engine.engine import Engine
from draftsmith.engine.proposal import Verdict
from draftsmith.eval.evaluation import Evaluation
from draftsmith.pipeline.measurement import measure
from draftsmith.prompts import Conversation
from draftsmith.report.schema import Identity
from draftsmith.report.text import verdict

HELLO = Conversation([{"role": "user", "content": "hello"}])
IDENTITY = Identity(target="tiny", target_revision="", drafter="scripted", drafter_weights=None, target_change=None)


@pytest.fixture
def measure_scripted(endless_chat):
    def report(rank, **settings):
        target = tiny.wrap(tiny.model())
        prompt = endless_chat.encode(HELLO, HELLO.messages).token_ids
        drafter = Scripted(prompt + tiny.reference_greedy(target.model, prompt, 30), tiny.VOCAB, rank)
        settings = EvalSettings(**{"max_new_tokens": 21, "policy": "chain:4", "timed_rows": 0} | settings)
        evaluation = Evaluation(target, endless_chat, [HELLO] * max(3, settings.timed_rows), settings, seed=0)
        return measure(evaluation, IDENTITY, drafter, rivals={})

    return report


def test_a_drafter_that_is_always_right_scores_its_depth_plus_one(measure_scripted):
    report = measure_scripted(rank=0)
    overall = report.overall
    assert (overall.new_tokens, overall.rounds, overall.accepted_length, overall.acceptance_rate) == (63, 12, 5, 1)
    assert [(position.judged, position.accepted) for position in report.by_position] == [(12, 12)] * 4
    assert overall.speedup is None
    assert verdict(report) == [
        "Accepted length: 5.00 tokens a round, on 3 built-in prompts.",
        "Speed: not timed.",
        "Output: unchanged. 3 of 3 greedy responses match the target, token for token.",
    ]


def test_a_drafter_that_is_always_wrong_scores_one(measure_scripted):
    report = measure_scripted(rank=1)
    overall = report.overall
    assert (overall.rounds, overall.judged, overall.accepted_length, overall.acceptance_rate) == (60, 60, 1, 0)
    assert report.lossless.identical == 3


def test_a_slowdown_is_reported_as_one(measure_scripted, clock, monkeypatch):
    def timed_step(engine, step=Engine.step):
        clock.now += 4 if engine.drafter else 1
        return step(engine)

    monkeypatch.setattr(Engine, "step", timed_step)
    report = measure_scripted(rank=1, timed_rows=5, max_new_tokens=4, batch_sizes=[])
    assert report.overall.speedup_ci == pytest.approx((0.25, 0.25))  # No draft is accepted, so the steps are as many.
    assert "slower than decoding without a drafter (5 prompts timed)." in verdict(report)[1]


def test_too_few_timings_give_no_interval_and_no_claim_of_a_speedup(measure_scripted):
    report = measure_scripted(rank=0, timed_rows=2, batch_sizes=[])
    assert report.overall.speedup_ci is None
    for speedup, relation in {1.01: "not shown to be faster than", 0.95: "slower than"}.items():
        report.overall.speedup = speedup
        expected = f"{speedup}x, {relation} decoding without a drafter (2 prompts timed, too few for an interval)."
        assert expected in verdict(report)[1]


def test_a_verifier_that_accepts_anything_is_caught(measure_scripted, monkeypatch):
    def lenient(proposal, logits, context):
        return Verdict(torch.full((len(logits),), proposal.tree.size - 1), logits[:, -1].argmax(-1))

    monkeypatch.setattr("draftsmith.engine.verifiers.greedy", lenient)
    report = measure_scripted(rank=1)
    assert report.lossless.mismatches == 3
    assert "Output: CHANGED in 3 responses" in verdict(report)[2]


def test_the_report_has_its_documented_shape_and_keeps_users_text_as_text(models, tmp_path, cpu_options):
    categories = ["maths", "<script>|*x*\n# y"]
    rows = [{"prompt": f"p{n}", "category": categories[n % 2]} for n in range(6)]
    options = cpu_options | {"max_new_tokens": 8, "temperature": 1.0, "policy": "searched:3", "rows": 5}
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", rows)
    report = draftsmith.evaluate(models["target"], models["draft"], prompts=prompts, out=tmp_path / "out", **options)
    assert report == json.loads((tmp_path / "out/report.json").read_text())
    assert (report["format_version"], report["verifier"], report["lossless"]["identical"]) == (1, "rsd", 5)
    assert report["by_category"].keys() == set(categories)
    assert report["rivals"].keys() == {"lookup"}
    assert report["settings"].keys() == {"seed", *EvalSettings.model_fields} - {"prompts"}
    for figures in (report["overall"], *report["by_category"].values()):
        assert figures["accepted_length"] == (figures["new_tokens"] - figures["prompts"]) / figures["rounds"]
        assert figures["speedup"] == pytest.approx(figures["tokens_per_second"] / figures["baseline_tokens_per_second"])
    low, high = report["overall"]["speedup_ci"]
    assert low <= report["overall"]["speedup"] <= high
    assert [speed["batch_size"] for speed in report["by_batch_size"]] == [1, 4, 16]
    assert report["round_seconds"]["plain"] > 0
    assert r"| \<script\>\|\*x\* \# y |" in (tmp_path / "out/report.md").read_text()
