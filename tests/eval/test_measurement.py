import json
import time
from types import SimpleNamespace

import pytest
import tiny
import torch
from scripted import Scripted

import draftsmith
from draftsmith.config.recipe import EvalSettings, TemplateSettings
from draftsmith.engine.engine import Request, RequestOutput
from draftsmith.eval.evaluation import Evaluation
from draftsmith.eval.exactness import check_exactness
from draftsmith.eval.statistics import PromptCounts, Timing, length_gain, summarise
from draftsmith.eval.timing import time_engines, timed_batches
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation
from draftsmith.report.files import verdict
from draftsmith.tune.calibration import CalibrationSet
from draftsmith.tune.tree_search import acceptance_by_rank, best_tree

HELLO = Conversation([{"role": "user", "content": "hello"}])
CPU = {"device": "cpu", "dtype": "float32"}


@pytest.fixture
def chat(models):
    chat = ChatTokenizer(ModelSpec(models["target"], tiny.hardware()), TemplateSettings())
    chat.stop_ids = frozenset()
    return chat


def measure(chat, rank, drafter_class=Scripted, **settings):
    target, prompt = tiny.wrap(tiny.model()), chat.encode(HELLO, HELLO.messages)
    drafter = drafter_class(prompt + tiny.stock_greedy(target.model, prompt, 30), tiny.VOCAB, rank)
    settings = EvalSettings(**{"max_new_tokens": 21, "policy": "chain:4", "timed_rows": 0} | settings)
    evaluation = Evaluation(target, chat, [HELLO] * max(3, settings.timed_rows), settings, 0)
    return {"prompts_in_corpus": 0} | evaluation.measure(drafter, {})


def test_a_drafter_that_is_always_right_scores_its_depth_plus_one(chat):
    report = measure(chat, rank=0)
    overall = report["overall"]
    assert [overall[key] for key in ("new_tokens", "rounds", "accepted_length", "acceptance_rate")] == [63, 12, 5, 1]
    assert [(row["judged"], row["accepted"]) for row in report["by_position"]] == [(12, 12)] * 4
    assert (overall["speedup"], verdict(report)[1]) == (None, "Speed: not timed.")


def test_a_drafter_that_is_always_wrong_scores_one(chat):
    report = measure(chat, rank=1)
    assert [report["overall"][key] for key in ("rounds", "judged", "accepted_length", "acceptance_rate")] == [
        60,
        60,
        1,
        0,
    ]
    assert report["lossless"]["identical"] == 3


def test_a_slowdown_is_reported_as_one(chat):
    class Slow(Scripted):
        def guess(self, *arguments):
            time.sleep(0.05)
            return super().guess(*arguments)

    report = measure(chat, 1, Slow, timed_rows=5, max_new_tokens=4, batch_sizes=[])
    assert report["overall"]["speedup_ci"][1] < 1
    assert "slowdown" in verdict(report)[1]


def counts(new_tokens, rounds, key=0):
    return PromptCounts(
        key, "", 1, new_tokens, rounds, accepted=new_tokens - 1 - rounds, judged=new_tokens - 1, drafted=0
    )


def test_figures_pool_raw_counts_rather_than_average_ratios():
    timings, plain = [Timing("", 1, 10, 1), Timing("", 1, 90, 3)], [Timing("", 1, 10, 1), Timing("", 1, 90, 9)]
    figures = summarise([counts(11, 10), counts(91, 30)], timings, plain)
    assert [figures[key] for key in ("accepted_length", "acceptance_rate", "tokens_per_second", "speedup")] == [
        2.5,
        0.6,
        25,
        2.5,
    ]
    assert figures["accepted_length_ci"] is figures["speedup_ci"] is None


def test_an_interval_by_hand():
    # A resample of five holds the long prompt 0 times in 33%, 3 times or more in 5.8%, and 4 or more in 0.7%.
    figures = summarise([counts(11, 10)] * 4 + [counts(61, 10)], [], [])
    assert (figures["accepted_length"], figures["accepted_length_ci"]) == (2, [1, 4])


def test_a_paired_interval_sees_a_small_steady_gain_between_unlike_prompts():
    theirs = [counts(10 * key + 11, 10, key) for key in range(8)]
    ours = [counts(10 * key + 12, 10, key) for key in range(8)]
    assert length_gain(ours, theirs)["accepted_length_gain_ci"] == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize(
    ("dtype", "gap", "kind"),
    [(torch.float32, 0.001, "mismatches"), (torch.bfloat16, 0.25, "ties"), (torch.bfloat16, 2.0, "mismatches")],
)
def test_ties_are_told_from_bugs_by_the_logit_gap(dtype, gap, kind):
    target = tiny.wrap(tiny.model().to(dtype))
    target.plain_logits = lambda tokens, last: torch.tensor([[20.0, 20 - gap, 0]] * last)
    replies = [RequestOutput(0, Request([5], 3), tokens) for tokens in ([0, 0, 0], [0, 1, 0], [1, 0, 2])]
    result = check_exactness(target, replies)
    expected = {"checked": 3, "identical": 1, "ties": 0, "mismatches": 1}
    expected[kind] += 1
    assert expected.items() <= result.items()
    assert result["differences"][0] == {"reply": 1, "position": 1, "logit_gap": pytest.approx(gap, abs=1e-5)}


def test_a_verifier_that_accepts_anything_is_caught(chat, monkeypatch):
    def lenient(proposal, logits, round):
        return torch.full((len(logits),), proposal.tree.size - 1), logits[:, -1].argmax(-1)

    monkeypatch.setattr("draftsmith.engine.verifiers.greedy", lenient)
    report = measure(chat, rank=1)
    assert report["lossless"]["mismatches"] == 3 and "CHANGED" in verdict(report)[2]


def test_timed_rows_are_spread_over_the_categories():
    assert timed_batches(list("aaaabbc"), 4, 1) == [("a", [0]), ("a", [1]), ("b", [4]), ("c", [6])]
    assert timed_batches(list("aaaabbc"), 3, 2) == [("a", [0, 1]), (None, [4, 6])]
    assert [len(rows) for _, rows in timed_batches(list("aaaabbc"), 99, 3)] == [3, 3]
    assert [len(rows) for _, rows in timed_batches(list("aaaabbc"), 1, 32)] == [7]


def test_timing_takes_turns_within_a_reply_so_that_a_slow_spell_hits_all_alike(monkeypatch):
    """A round takes 0.03 s, but 0.09 s from the third to the sixth second. One engine emits two tokens in it."""
    clock, target = [0.0], tiny.wrap(tiny.model())
    engines = {"plain": tiny.engine(target), "drafter": tiny.engine(target)}

    def decode(engine, rows, limit):
        reply = RequestOutput(0, Request([1], limit))
        while len(reply.token_ids) < limit:
            clock[0] += 0.09 if 3 < clock[0] < 6 else 0.03
            reply.token_ids += [7] * (2 if engine is engines["drafter"] else 1)
            yield reply

    monkeypatch.setattr("draftsmith.eval.timing.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    timings, warm_up, replies, _ = time_engines(engines, [("a", [0])], decode, 200)
    (plain,), (ours,) = timings.values()
    assert plain.new_tokens == ours.new_tokens == len(replies["drafter"][0].token_ids) == 200
    assert warm_up == pytest.approx({"plain": 8 * 0.03, "drafter": 4 * 0.03})
    assert plain.seconds + ours.seconds + sum(warm_up.values()) == pytest.approx(clock[0])
    assert plain.seconds / ours.seconds == pytest.approx(2, rel=0.04)  # whole replies in turn would give 2.67


def test_the_best_tree_by_hand():
    # Worths: 0 is 0.6, 0.0 is 0.3, 1 is 0.2, 0.1 is 0.18, 1.0 is 0.1, 1.1 is 0.06.
    assert best_tree([[0.6, 0.2], [0.5, 0.3]], 5) == [(0,), (0, 0), (1,), (0, 1), (1, 0)]


def test_acceptance_by_rank_counts_only_rounds_that_reached_a_depth():
    ends = ([()] * 2 + [(1,)] * 2 + [(0,)] * 2 + [(0, 0)] * 3 + [(0, 1)]) * 1000
    assert acceptance_by_rank(ends, 2, 2) == [pytest.approx(rates, abs=0.002) for rates in ([0.6, 0.2], [0.5, 1 / 6])]


def test_the_search_goes_deep_for_a_good_drafter_and_wide_for_a_poor_one(chat):
    target = tiny.wrap(tiny.model())

    def search(draft):
        found = CalibrationSet(target, chat, EvalSettings()).strategy(tiny.standalone(draft), "searched:4")
        return found.name.removeprefix("paths:")

    assert search(target.model) == "0/0.0/0.0.0/0.0.0.0"
    assert search(tiny.noisy_copy(target.model, 0.15)) == "0/1/2/3"


def test_the_report_has_its_documented_shape_and_keeps_users_text_as_text(models, tmp_path):
    names = ["maths", "<script>|*x*\n# y"]
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": f"p{n}", "category": names[n % 2]} for n in range(6)])
    settings = {
        "prompts": prompts,
        "out": tmp_path / "out",
        "max_new_tokens": 8,
        "temperature": 1.0,
        "policy": "searched:3",
    }
    report = draftsmith.evaluate(models["target"], models["draft"], rows=5, **settings, **CPU)
    assert report == json.loads((tmp_path / "out/report.json").read_text())
    assert (report["format_version"], report["verifier"], report["lossless"]["identical"]) == (1, "rsd", 5)
    assert report["by_category"].keys() == set(names) and report["rivals"].keys() == {"lookup"}
    for figures in (report["overall"], *report["by_category"].values()):
        assert figures["accepted_length"] == (figures["new_tokens"] - figures["prompts"]) / figures["rounds"]
        assert figures["speedup"] == pytest.approx(figures["tokens_per_second"] / figures["baseline_tokens_per_second"])
    low, high = report["overall"]["speedup_ci"]
    assert low <= report["overall"]["speedup"] <= high
    assert [row["batch_size"] for row in report["by_batch_size"]] == [1, 4, 16] and report["round_seconds"]["plain"] > 0
    assert r"| \<script\>\|\*x\* \# y |" in (tmp_path / "out/report.md").read_text()
