import shlex

import pytest

import draftsmith
from draftsmith.cli.app import main
from draftsmith.commands.plan import decide, plan_text

RECIPES = {"distillspec", "fastdraft", "medusa", "hydra", "kangaroo", "eagle3", "dflash", "dspark", "dflash2"}


def family(speedup, needed_length):
    return {
        "expected_speedup": speedup,
        "expected_length": 2.0,
        "worthwhile_length": needed_length,
        "longest_length": 4,
    }


def test_the_verdict_weighs_training_against_what_needs_none():
    assert decide({"a": family(1.5, 1.8)}, untrained_speedup=1.3) == "worth it"
    assert decide({"a": family(1.5, 2.4)}, untrained_speedup=1.6) == "only with long training"
    assert decide({"a": family(0.8, 3.5), "b": family(0.5, 9.0)}, untrained_speedup=1.0) == "not worth it"


def test_it_measures_every_family_and_suggests_a_command_that_runs(models, job, tmp_path, monkeypatch, cpu_options):
    prompts = job()["prompts"]
    plan = draftsmith.plan(**models, prompts=prompts, rows=3, batch_sizes=[2], **cpu_options)
    assert set(plan["families"]) == RECIPES
    assert set(plan["untrained"]) == {"lookup", models["draft"]}
    for result in plan["families"].values():
        assert min(result["training_seconds"], result["corpus_seconds"], result["memory_bytes"]) > 0
        for length, speedup in result["speedups"].items():
            assert (length > result["break_even_length"]) == (speedup > 1)

    verdicts = {
        "not worth it": "**Not worth it here.**",
        "worth it": f"**Worth it: train {plan['recipe']}.**",
        "only with long training": "**Worth it only with long training.**",
    }
    for decision in verdicts:
        text = plan_text(plan | {"decision": decision})
        assert text.split("\n")[2].startswith(verdicts[decision])
        assert [other for other, verdict in verdicts.items() if verdict in text] == [decision]
    assert plan["recipe"] in ("eagle3", "distillspec")
    assert [name for name, result in plan["families"].items() if result["is_length_measured"]] == ["distillspec"]
    text = plan_text(plan | {"decision": "worth it", "recipe": "eagle3"})
    assert "Only training tells what it reaches" in text and "likely" not in text.lower()

    command = shlex.split(plan["families"]["medusa"]["command"])
    assert f"--prompts={prompts}" in command and any(word.startswith("--budget=") for word in command)
    monkeypatch.setattr("sys.argv", [*command, "--dry-run", "--out", str(tmp_path / "suggested")])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0
