"""The cost model, the search over policies, and the commands `plan`, `tune` and `compare`."""

import importlib.metadata
import json
import shlex
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import tiny
import torch

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.commands.compare import comparison_text
from draftsmith.commands.plan import decide, plan_text
from draftsmith.config.recipe import EvalSettings, SamplingParams
from draftsmith.engine.engine import Request, RequestOutput
from draftsmith.engine.speculative_config import parse_schedule
from draftsmith.eval.evaluation import PLAIN, Evaluation
from draftsmith.eval.prompt_sets import calibration_prompts, evaluation_prompts
from draftsmith.eval.statistics import Timing, speed_ratio
from draftsmith.eval.timing import Timed
from draftsmith.models.language_model import LanguageModel
from draftsmith.report.files import verdict
from draftsmith.tune import cost_model as costs
from draftsmith.tune.calibration import with_best_timed_again
from draftsmith.tune.cost_model import Acceptance, CostModel, Projection
from draftsmith.tune.policy_search import projected_speedups, tuned_text

CPU = {"device": "cpu", "dtype": "float32", "max_new_tokens": 12}


def test_a_projection_by_hand():
    projection = Projection(rows=2, reply_tokens=101, length=2.5, prefill=1.0, verification=0.04, drafting=0.01)
    assert projection.tokens_per_second == pytest.approx(2 * 101 / (1 + 40 * 0.05))
    assert projection.length_for(202 / 6) == pytest.approx(1.0)  # 100 rounds in the 5 seconds after the prefill
    assert projection.length_for(202) == float("inf")


def test_the_model_recovers_the_costs_of_a_machine_whose_clock_is_scripted(monkeypatch):
    """A pass of the target takes 9 + rows * width ticks, and one of the draft 2."""
    target, draft, clock = tiny.wrap(tiny.model()), tiny.standalone(tiny.model(seed=1)), [0]
    step = LanguageModel.step

    def ticking(model, cache, rows, span, tokens, *others, **options):
        clock[0] += 9 + tokens.numel() if model is target else 2
        return step(model, cache, rows, span, tokens, *others, **options)

    def seconds(work, device):
        began = clock[0]
        return work(), clock[0] - began

    monkeypatch.setattr(LanguageModel, "step", ticking)
    monkeypatch.setattr(costs, "seconds", seconds)
    model = CostModel(target, [RequestOutput(0, Request([5, 6, 7, 8], 41), [9] * 41)], SamplingParams())
    found = model.project(tiny.engine(target, draft, "chain:3").strategy, draft, 1, Acceptance(2.0, Counter([4])))
    assert (found.verification, found.drafting) == pytest.approx((13, 3 * 2))  # two guesses and a reading
    assert found.prefill == pytest.approx((9 + 24 + 2) * 4 / 24)
    assert model.speedup(found) == pytest.approx((33 / 6 + 40 * 10) / (35 / 6 + 20 * 19))
    assert model.pass_cost(1, 20) == pytest.approx(2.9)  # between widths that are timed
    # Two rows that are each narrow half of the time make a narrow batch a quarter of the time.
    assert model.verification(2, Acceptance(1, Counter([1, 5]))) == pytest.approx(0.25 + 0.75 * 19 / 11)


def search(length, cost, error=lambda policy, closely: 1):
    """The best policy, on a machine where these functions of a policy give its accepted length and a round's cost."""

    def acceptance(_, policy):
        return SimpleNamespace(length=length(policy), cost=cost(policy))

    def project(_, policy, rows, closely):
        return length(policy) / (cost(policy) + 0.02 * (policy != "none")) * error(policy, closely)

    model = SimpleNamespace(verification=lambda rows, accepted: accepted.cost, speedup=float)
    trial = SimpleNamespace(costs=model, acceptance=acceptance, strategy=lambda _, policy: policy, project=project)
    found = projected_speedups(trial, SimpleNamespace(max_depth=None, acceptance_head=None, family="any"), 1)
    return max(found, key=found.get)


def chain_depth(policy):
    return int(policy[6:]) if policy[6:].isdigit() else 0


def chain_length(policy):
    """Each draft of a chain is accepted with chance 0.6. Nothing else is ever accepted."""
    return (1 - 0.6 ** (chain_depth(policy) + 1)) / 0.4


@pytest.mark.parametrize(("width_cost", "best"), [(0.02, "chain:5"), (0.2, "chain:2"), (0.9, "none")])
def test_the_search_finds_the_peak_of_goodput_even_where_that_is_no_speculation(width_cost, best):
    assert search(chain_length, lambda policy: 1 + width_cost * chain_depth(policy)) == best


def test_a_policy_that_was_unlucky_in_a_quick_timing_gets_another():
    """Truly, chain:1 gives 1.6 / 1.62, and chain:2 gives 1.96 / 1.93."""
    costs = {"none": 2, "chain:1": 1.6, "chain:2": 1.91}

    def error(policy, closely):
        return 0.95 if policy == "chain:2" and not closely else 1

    assert search(chain_length, lambda policy: costs.get(policy, 9), error) == "chain:2"


def test_however_many_were_lucky_the_winner_has_been_timed_closely():
    quick, true = dict.fromkeys("abcde", 1.3) | {"f": 1.29}, dict.fromkeys("abcde", 1.2) | {"f": 1.28}
    assert with_best_timed_again(quick, true.get) == true


def test_lookup_is_lengthened_for_as_long_as_that_pays():
    lengths = {"chain:1,lookup=4": 2.0, "chain:1,lookup=7": 2.3, "chain:1,lookup=11": 2.1}
    assert search(lambda policy: lengths.get(policy, 1), lambda policy: 1) == "chain:1,lookup=7"


def test_no_built_in_prompt_is_both_chosen_on_and_reported():
    chosen_on, reported = {prompt.key for prompt in calibration_prompts()}, evaluation_prompts(EvalSettings(), 0)[1]
    assert len(chosen_on) == 24 and not chosen_on & reported


def test_tune_drops_a_choice_that_loses_when_timed_and_the_engine_follows_the_rest(job, tmp_path, monkeypatch):
    drafter = draftsmith.train_drafter("eagle3", **job(draft=None)) / "drafter"
    fresh = tiny.write_rows(tmp_path / "fresh.jsonl", [{"prompt": f"new {n}"} for n in range(20)])
    others = [job()["prompts"], fresh]
    best, timed_on = {1: "tree:5,depth=2", 4: "chain:1", 16: "chain:1", 64: "chain:2"}, []

    def time(evaluation, entrants):
        timed_on.extend(prompt.messages[0]["content"] for prompt in evaluation.prompts)
        if evaluation.settings.batch_size == 64:
            raise torch.OutOfMemoryError
        spent = {PLAIN: 1, **dict.fromkeys(entrants, 1.1 if evaluation.settings.batch_size == 16 else 0.8)}
        return Timed({name: [Timing(None, 1, 10, seconds)] for name, seconds in spent.items()}, spent, {})

    def scripted(trial, drafter, rows):
        scripted.prompts = [trial.chat.decode(reply.request.prompt) for reply in trial.replies]
        return {"none": 1.0, best[rows]: 1.3}

    monkeypatch.setattr("draftsmith.tune.policy_search.projected_speedups", scripted)
    monkeypatch.setattr(Evaluation, "time", time)
    tuned = draftsmith.tune(drafter=drafter, prompts=others, batch_sizes=list(best), **CPU)
    assert tuned["policy"] == "tree:5,depth=2+chain:1@3+none@9" and "serve without a drafter" in tuned_text(tuned)
    chosen_on = {text.removeprefix("user\n").removesuffix("assistant\n") for text in scripted.prompts}
    assert len(chosen_on) == len(set(timed_on)) == 10 and not chosen_on & set(timed_on)
    assert all(text.startswith("new") for text in [*chosen_on, *timed_on])  # none that it was trained on
    (stored,) = json.loads((drafter / "draftsmith.json").read_text())["tuned"]
    assert stored["hardware"]["device"] == tiny.hardware().describe()["device"]

    def policy(**options):
        report = draftsmith.evaluate(drafter=drafter, out=tmp_path / "report", rows=2, timed_rows=0, **CPU | options)
        return report["policy"]

    assert [policy(batch_size=size) for size in (2, 3, 9)] == ["tree:5,depth=2", "chain:1", "none"]
    assert policy(policy="chain:2") == "chain:2"
    assert policy(dtype="bfloat16") == policy(temperature=1) == "tree:5,depth=3"  # the recipe's

    draftsmith.tune(drafter=drafter, prompts=job()["prompts"], batch_sizes=[1], **CPU)  # all in its corpus
    assert "bicycle" in scripted.prompts[0]


def test_figures_on_a_drafters_own_corpus_say_so(job, tmp_path):
    drafter, own = draftsmith.train_drafter("medusa", **job(draft=None)) / "drafter", job()["prompts"]
    options = {"prompts": [own, job()["eval_prompts"]], "timed_rows": 0, **CPU}
    report = draftsmith.evaluate(drafter=drafter, out=tmp_path / "report", **options)
    assert "on 24 prompts. The drafter's corpus holds 20 of them" in verdict(report)[0]
    text = comparison_text(draftsmith.compare([drafter, "lookup"], **options))
    assert text.count("in its corpus") == text.count("drafter (20 of the prompts are in its corpus)") == 1
    # Another drafter in the run's folder need not have been trained there.
    other = shutil.copytree(drafter, drafter.with_name("other"))
    assert draftsmith.evaluate(drafter=other, out=tmp_path / "other", **options)["prompts_in_corpus"] == 0


def test_tune_for_real_gives_a_table_that_can_be_passed_as_a_policy(models):
    tuned = draftsmith.tune(models["target"], models["draft"], rows=2, timed_rows=2, batch_sizes=[2, 1], **CPU)
    assert [row["batch_size"] for row in tuned["by_batch_size"]] == [1, 2] and not tuned["is_stored"]
    assert all(row["speedup"] > 1 or row["policy"] == "none" for row in tuned["by_batch_size"])
    assert 1 in parse_schedule(tuned["policy"])


def test_a_timed_batch_may_narrow_for_a_later_turn(models, tmp_path):
    prompts = tiny.write_rows(tmp_path / "turns.jsonl", [{"turns": ["a", "and then?"]}, {"turns": ["b"]}])
    report = draftsmith.evaluate(models["target"], prompts=prompts, out=tmp_path, batch_size=2, batch_sizes=[], **CPU)
    assert report["overall"]["timed_prompts"] == 2


def family(speedup, needed):
    return {"expected_speedup": speedup, "expected_length": 2.0, "worthwhile_length": needed, "longest_length": 4}


def test_the_verdict_weighs_training_against_what_is_free():
    assert decide({"a": family(1.5, 1.8)}, bar=1.3) == "worth it"
    assert decide({"a": family(1.5, 2.4)}, bar=1.6) == "only with long training"
    assert decide({"a": family(0.8, 3.5), "b": family(0.5, 9.0)}, bar=1.0) == "not worth it"


def test_plan_measures_every_family_and_suggests_a_command_that_runs(models, job, tmp_path, monkeypatch):
    options = {"draft": models["draft"], "prompts": job()["prompts"], "rows": 3, "batch_sizes": [2]}
    plan = draftsmith.plan(models["target"], **options, **CPU)
    assert set(plan["families"]) == {
        "distillspec",
        "fastdraft",
        "medusa",
        "hydra",
        "kangaroo",
        "eagle3",
        "dflash",
        "dspark",
    }
    assert set(plan["untrained"]) == {"lookup", models["draft"]}
    for found in plan["families"].values():
        assert found["training_seconds"] > 0 < found["corpus_seconds"] and found["memory_bytes"] > 0
        assert all((length > found["break_even_length"]) == (gain > 1) for length, gain in found["speedups"].items())
    for decision, words in (
        ("not worth it", "**Not worth it here.**"),
        ("worth it", f"**Worth it: train {plan['recipe']}.**"),
        ("only with long training", "**Worth it only with long training.**"),
    ):
        assert plan_text(plan | {"decision": decision}).split("\n")[2].startswith(words)
    few, many = (
        plan_text(plan | {"decision": "worth it", "corpus_rows": rows}) for rows in (plan["corpus_rows"], 2000)
    )
    assert "you gave 20, so expect less" in few and "expect less" not in many
    _, *words = shlex.split(plan["families"]["medusa"]["command"])
    monkeypatch.setattr("sys.argv", ["draftsmith", *words, "--dry-run", "--out", str(tmp_path / "suggested")])
    from draftsmith.cli.app import main

    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0 and f"--prompts={options['prompts']}" in words


def test_compare_tells_a_real_lead_from_noise(models, job, tmp_path):
    twin = tiny.save(tmp_path / "twin", seed=1, hidden_size=24, num_hidden_layers=1)
    drafters = [models["draft"], models["target"], twin]
    options = {"prompts": job()["prompts"], "timed_rows": 0, "policy": "chain:3", "out": tmp_path / "compared"}
    comparison = draftsmith.compare(drafters, target=models["target"], **options, **CPU)
    assert list(comparison["drafters"]) == [models["target"], models["draft"], twin]
    assert [pair["length"] for pair in comparison["pairs"]] == ["longer", "longer", "within noise"]
    assert comparison["drafters"][models["target"]]["overall"]["acceptance_rate"] == 1  # it drafts for itself
    assert "is ahead in accepted length" in (tmp_path / "compared/comparison.md").read_text()
    assert "No clear winner" in comparison_text(comparison | {"pairs": comparison["pairs"][2:]})


def test_speedups_are_compared_pair_by_pair_each_against_its_own_baseline():
    def timings(*seconds):
        return [Timing(None, 1, 10, value) for value in seconds]

    found = speed_ratio(*(timings(*(scale * n for n in range(1, 6))) for scale in (1, 3, 4, 8)))
    assert [found["speed_ratio"], *found["speed_ratio_ci"]] == pytest.approx([1.5] * 3)


@pytest.fixture
def report(models, job, tmp_path):
    def written(name, target=models["target"], drafter="lookup", **changes):
        options = {"prompts": job()["eval_prompts"], "timed_rows": 2, "batch_sizes": [], **CPU} | changes
        draftsmith.evaluate(target, drafter, out=tmp_path / name, **options)
        return tmp_path / name

    return written


def test_a_checkout_that_is_not_installed_reports_its_version(report, monkeypatch):
    installed, distribution = importlib.metadata.version("draftsmith"), importlib.metadata.distribution
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: distribution(name.replace("draftsmith", "?")))
    assert json.loads((report("uninstalled") / "report.json").read_text())["versions"]["draftsmith"] == installed


def test_two_timings_give_no_interval_and_no_claim(report):
    written = json.loads((report("few") / "report.json").read_text())
    written["overall"]["speedup"] = 1.01
    assert written["overall"]["speedup_ci"] is None and "too few timings" in verdict(written)[1]


def test_reports_are_pooled_only_if_they_measured_alike(report, models, job, tmp_path):
    first = report("first")
    earlier = json.loads((first / "report.json").read_text())
    for key in ("prompts_in_corpus", "execution", "baseline_execution", "unfair_speedup", "fallbacks"):
        del earlier[key]  # which a report may lack
    (first / "report.json").write_text(json.dumps(earlier))
    comparison = draftsmith.compare([first, report("second", drafter=models["draft"]) / "report.json"])
    assert comparison["pairs"][0]["speed_ratio"] >= 1
    unlike = {
        "prompts": {"prompts": job()["prompts"], "rows": 4},
        "target": {"target": models["draft"]},
        "temperature": {"temperature": 1},
        "max_new_tokens": {"max_new_tokens": 5},
    }
    for name, changes in unlike.items():
        with pytest.raises(DraftsmithError, match=f"they differ in {name}"):
            draftsmith.compare([first, report(name, **changes)])
    with pytest.raises(DraftsmithError, match="only reports and no settings"):
        draftsmith.compare([first, "lookup"])
    (tmp_path / "other.json").write_text("[1]")
    with pytest.raises(DraftsmithError, match="or no report"):
        draftsmith.compare([first, tmp_path / "other.json"])
