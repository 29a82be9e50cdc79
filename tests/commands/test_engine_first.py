"""A run, a plan and a tuning that name their engine end with what that engine runs."""

import json
import shlex

import pytest
import torch
from helpers import exported, tiny
from safetensors.torch import load_file

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.cli.app import main
from draftsmith.commands.tune import tuned_text
from draftsmith.drafters.record import RECORD_FILE, Tuned, read_record
from draftsmith.eval.evaluation import BASELINE, Evaluation
from draftsmith.eval.timing import EngineTiming
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.report.schema import BatchTiming
from draftsmith.tuning.policy_search import PolicyChooser

CPU = {"device": "cpu", "dtype": "float32", "max_new_tokens": 8}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exported.target(tmp_path_factory.mktemp("target"), num_hidden_layers=12)


def stored(path):
    return json.loads(path.read_text())


def vllm_config(command):
    return json.loads(shlex.split(command)[-1])


@pytest.mark.parametrize(
    ("engine", "has_norms", "layers"),
    [("vllm", True, [2, 8, 10]), ("gguf", False, [2, 8, 10]), ("openvino", False, [3, 7, 10])],
)
def test_the_drafter_its_report_and_its_export_are_the_engines(job, target, engine, has_norms, layers):
    run = draftsmith.run("eagle3", **job(target=target, draft=None, engine=engine, eval__policy="tree:5,depth=2"))
    export = run / f"export-{engine}"
    expected = {"fc_norm": has_norms, "norm_output": has_norms, "eagle_aux_hidden_state_layer_ids": layers}
    assert exported.config(export).items() >= expected.items()
    exported.assert_same(exported.logits(export, target), exported.logits(run / "drafter", target))
    report = stored(run / "report/report.json")
    assert (report["engine"], report["policy"], report["served_chain"]) == (engine, "chain:2", 2)
    assert report["chain"]["2"]["rounds"] == report["overall"]["rounds"]
    assert str(export) in (export / "serve.sh").read_text()
    assert f"{report['overall']['accepted_length']:.2f}" in (export / "README.md").read_text()


def test_a_run_ends_with_its_serve_command_and_a_rerun_loses_nothing(job, target, monkeypatch, capsys):
    arguments = job(target=target, draft=None, engine="vllm", eval__policy="chain:2")
    run = draftsmith.run("eagle3", **arguments)
    export = run / "export-vllm"
    (export / "mine").write_text("kept")
    words = ["--recipe", run / "recipe.yaml", "--out", run, "--engine", "vllm"]
    monkeypatch.setattr("sys.argv", ["draftsmith", "run", *map(str, words)])
    with pytest.raises(SystemExit):
        main()
    command = capsys.readouterr().out.splitlines()[-1]
    assert vllm_config(command) == {"method": "eagle3", "model": str(export), "num_speculative_tokens": 2}
    assert (export / "mine").exists()

    draftsmith.run("eagle3", **job(target=target, draft=None, engine="vllm", eval__policy="chain:4"))
    assert '"num_speculative_tokens": 4' in (export / "serve.sh").read_text()
    assert (run / "earlier-1/export-vllm/mine").read_text() == "kept"


def test_a_rerun_keeps_an_export_that_drafts_otherwise_than_its_drafter(job, target, tmp_path):
    draft = draftsmith.train_drafter("dflash", **job(target=target, draft=None, drafter__vocab_size=64)) / "drafter"
    arguments = job(target=target, draft=draft, engine="transformers", out=tmp_path / "further")
    for _ in range(2):
        run = draftsmith.run("dflash", **arguments)
    assert read_record(str(run / "export-transformers")).export.source_weights is None
    assert not (run / "earlier-1").exists()


def test_a_trained_drafter_serves_another_engine_and_its_export_can_be_trained_further(job, target, tmp_path):
    run = draftsmith.train_drafter("eagle3", **job(target=target, draft=None, engine="gguf"))
    draftsmith.train_drafter("eagle3", **job(target=target, draft=None, engine="vllm"))
    assert exported.config(run / "export-vllm")["fc_norm"] is False
    further = job(target=target, draft=run / "export-gguf", engine="gguf", out=tmp_path / "further")
    assert exported.config(draftsmith.train_drafter("eagle3", **further) / "export-gguf")["fc_norm"] is False


def test_an_online_run_from_before_engines_limited_policies_is_still_its_own(job, monkeypatch):
    arguments = job(engine="vllm", eval__policy="tree:4", corpus__rows=8)
    with monkeypatch.context() as patch:
        patch.setattr(DrafterInit, "_fit_policies_to_engine", lambda self: None)
        run = draftsmith.train_drafter("online", **arguments)
    weights = (run / "drafter/model.safetensors").read_bytes()
    draftsmith.train_drafter("online", **arguments)
    assert (run / "drafter/model.safetensors").read_bytes() == weights
    assert read_record(str(run / "drafter")).policy == "chain:3"


@pytest.mark.parametrize("engine", ["gguf", "openvino"])
def test_an_option_that_the_engine_lacks_is_refused_before_any_work(job, target, tmp_path, monkeypatch, engine):
    trained = exported.drafter(tmp_path / "drafter", target, "eagle3", feature_layers=[3, 7, 10])
    tiny.forbid_loading(monkeypatch)
    for changes in ({"draft": None, "drafter__fc_norm": True}, {"draft": trained}):
        with pytest.raises(DraftsmithError, match="has no fc_norm"):
            draftsmith.run("eagle3", **job(target=target, engine=engine, **changes))


@torch.no_grad()
def test_without_fc_norm_the_layers_start_at_one_scale_and_saving_changes_nothing(tmp_path, target):
    model = exported.loaded(target)
    drafter = tiny.feature_drafter("eagle3", model, fc_norm=False, feature_layers=[1, 11])
    aux = exported.training_batch(model, (1, 11)).hidden_states.aux
    before, after = (
        [part.square().mean().sqrt() for part in each.chunk(2, -1)] for each in (aux, aux * drafter.aux_scales)
    )
    assert before[1] > 2 * before[0] and after == pytest.approx([1, 1], abs=0.2)
    fused = drafter.fuse(aux)
    drafter.save(tmp_path, ModelSpec(target, tiny.hardware()), 3)
    torch.testing.assert_close(aux @ load_file(tmp_path / "model.safetensors")["fc.weight"].T, fused, atol=0.01, rtol=0)


def test_tune_tries_only_chains_and_the_export_follows_it(tmp_path, target, monkeypatch, few_timings):
    drafter = exported.drafter(tmp_path / "drafter", target, "eagle3")
    best = iter(["chain:4", "chain:2", "none"])
    tried = set()

    def choose(chooser, policies):
        tried.update(policies)
        policy = next(best)
        chooser._speed(policy)
        return policy

    def time(evaluation, candidates):
        seconds = {BASELINE: 1, **dict.fromkeys(candidates, 0.5)}
        return {name: EngineTiming(0, [BatchTiming(None, 1, 10, seconds[name])]) for name in seconds}

    monkeypatch.setattr(PolicyChooser, "choose", choose)
    monkeypatch.setattr(Evaluation, "time", time)
    tuned = draftsmith.tune(drafter=drafter, engine="vllm", batch_sizes=[4, 16], rows=2, **CPU)
    assert {policy.partition(":")[0] for policy in tried} == {"none", "chain"} and "," not in "".join(tried)
    assert f"export {drafter} --format vllm" in tuned_text(tuned)

    config = vllm_config(draftsmith.export_drafter(drafter, format="vllm", out=tmp_path / "vllm"))
    assert config["num_speculative_tokens"] == 4
    assert config["num_speculative_tokens_per_batch_size"] == [[1, 2, 4], [3, 8, 2], [9, 9, 0]]
    # It holds for no other engine.
    assert "--speculative-num-steps 3" in draftsmith.export_drafter(drafter, format="sglang", out=tmp_path / "sglang")
    report = draftsmith.evaluate(drafter=drafter, out=tmp_path / "report", rows=1, timed_rows=0, **CPU)
    assert (report["policy"], report["engine"], report["served_chain"]) == ("tree:5", "vllm", 4)


def test_sglang_gets_a_schedule_as_a_file_and_llama_cpp_its_first_length(tmp_path, target):
    paper = {"fc_norm": False, "norm_output": False, "feature_layers": [2, 6, 9]}
    drafter = exported.drafter(tmp_path / "drafter", target, "eagle3", **paper)
    record = read_record(str(drafter))
    schedule = {"hardware": {}, "greedy": True, "policy": "chain:5+chain:1@8", "by_batch_size": []}
    record.tuned = [Tuned(**schedule, engine=engine) for engine in ("sglang", "gguf")]
    record.write(drafter / RECORD_FILE)
    words = shlex.split(draftsmith.export_drafter(drafter, format="sglang", out=tmp_path / "sglang"))
    assert words[-2:] == ["--speculative-adaptive-config", str(tmp_path / "sglang/adaptive.json")]
    assert stored(tmp_path / "sglang/adaptive.json") == {"1": {"candidate_steps": [5]}, "8": {"candidate_steps": [1]}}
    convert, serve = draftsmith.export_drafter(drafter, format="gguf", out=tmp_path / "gguf").splitlines()
    assert f"convert_hf_to_gguf.py {tmp_path / 'gguf'} --target-model-dir {target}" in convert
    assert "--spec-type draft-eagle3 --spec-draft-n-max 5" in serve


def test_tune_refuses_what_the_engine_cannot_run(tmp_path, target, monkeypatch):
    hydra = exported.drafter(tmp_path / "drafter", target, "hydra")
    tiny.forbid_loading(monkeypatch)
    for drafter, message in ((hydra, "does not support the family"), ("recycling", "does not have the drafter")):
        with pytest.raises(DraftsmithError, match=f"vLLM {message}"):
            draftsmith.tune(target, drafter, engine="vllm")


def test_plan_considers_the_engines_families_and_chains(target, few_timings):
    plan = draftsmith.plan(target, engine="vllm", rows=2, batch_sizes=[1], **CPU)
    assert plan["families"].keys() == {"eagle3", "dflash", "dspark", "dflash2", "fastdraft"}
    assert all(family["policy"].startswith("chain:") for family in plan["families"].values())
    assert all("--engine=vllm" in family["command"] for family in plan["families"].values())
