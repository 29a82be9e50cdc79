"""A server gives the target's hidden states, and no layer of the target is loaded. The server is a test double."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import exported, mtp_targets, tiny, vllm_double
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus.shared_storage import BadFileError, SharedStorage

STRANGERS = ["cmpl-draftsmith-0123456789abcdef-1-0-1.safetensors", "notes.txt"]
STEPS = {"train__max_steps": 6, "train__batch_rows": 3, "train__learning_rate": 1e-3, "corpus__keep_states_gb": 0}


@pytest.fixture
def double(monkeypatch):
    monkeypatch.setattr("draftsmith.corpus.shared_storage._SECONDS_TO_APPEAR", 0.05)
    monkeypatch.setattr("draftsmith.corpus.shared_storage._SECONDS_TO_ABORT", 0.2)
    monkeypatch.setattr("draftsmith.corpus.server._MAX_BACKOFF_SECONDS", 0.01)
    with vllm_double.listening() as double:
        yield double


@pytest.fixture
def storage(tmp_path):
    """The folder also holds another run's file, and one of the user's."""
    folder = tmp_path / "my states"
    folder.mkdir()
    for name in STRANGERS:
        (folder / name).write_text("not ours")
    return folder


@pytest.fixture
def served(double, storage, job, caplog):
    """Return a run's arguments, once the double has been started with the command that its dry run prints."""

    def arguments(recipe, edit=lambda command: command, server=None, **keys):
        settings = {"url": double.url, "shared_storage_path": storage, "concurrency": 5, "retries": 3} | (server or {})
        given = job(**{"draft": None} | STEPS | keys, corpus__server=settings)
        with caplog.at_level("INFO", "draftsmith"):
            draftsmith.run(recipe, **given, dry_run=True)
        (*_, command) = (line for line in caplog.text.splitlines() if line.startswith("vllm serve"))
        double.start(shlex.split(edit(command))[1:])
        return given

    return arguments


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def weights_of(run):
    (*_, checkpoint) = sorted(run.glob("stages/*/checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    return load_file(checkpoint / "model.safetensors")


def assert_same_weights_as_live(recipe, arguments, corpus=None):
    run = arguments["out"]
    overrides = {key: value for key, value in arguments["overrides"].items() if key != "corpus.server"}
    live = arguments | {"overrides": overrides, "out": run.with_name("live"), "corpus": corpus or run}
    torch.testing.assert_close(weights_of(run), weights_of(draftsmith.run(recipe, **live)), atol=2e-5, rtol=1e-4)
    return live["out"]


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("eagle3", {"drafter__feature_layers": [3, 0, 1], "drafter__fc_norm": False, "eval__temperature": 0.8}),
        ("dspark", {}),
        ("medusa", {"eval__tuning_rows": 3}),
        ("distillspec", {}),
    ],
)
def test_a_run_trains_the_weights_that_the_live_target_does(served, storage, models, tmp_path, recipe, keys):
    target = tiny.save(tmp_path / "target", num_hidden_layers=4)
    arguments = served(recipe, target=target, draft=models["draft"] if recipe == "distillspec" else None, **keys)
    run = draftsmith.run(recipe, **arguments)
    live = assert_same_weights_as_live(recipe, arguments)
    assert names_in(storage) == STRANGERS
    ours, theirs = (json.loads((folder / "report/report.json").read_text()) for folder in (run, live))
    if not keys:  # The responses are greedy, and the policy is fixed.
        assert (ours["by_prompt"], ours["chain"]) == (theirs["by_prompt"], theirs["chain"])
    assert ours["overall"]["rounds"] and ours["overall"]["speedup"] is None and not ours["lossless"]["checked"]
    for page in ("report.md", "report.html"):
        text = (run / "report" / page).read_text()
        assert "speed and exactness were not measured" in text and "nchanged" not in text.replace("unchanged?", "")


def test_a_whole_run_loads_no_layer_of_a_target_that_only_vllm_can_run(served, double, tmp_path, monkeypatch):
    whole = mtp_targets.save(tmp_path / "whole", "glm-4.5")
    of_layers = [key for key in mtp_targets.read_tensors(whole) if key.startswith(("model.layers.0", "model.layers.1"))]
    packed = {f"{key}_packed": torch.zeros(1, dtype=torch.uint8) for key in of_layers}
    target = mtp_targets.edited(whole, tmp_path / "target", *of_layers, **packed)
    exported.edit_config(Path(target), quantization_config={"quant_method": "only_in_vllm"})
    arguments = served("mtp", lambda command: command.replace(target, whole), target=target, engine="vllm")

    loaded = []
    from_pretrained = PreTrainedModel.from_pretrained.__func__

    def recorded(cls, *args, **kwargs):
        model, info = from_pretrained(cls, *args, **kwargs)
        loaded.extend(name for name, _ in model.named_parameters())
        return model, info

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(recorded))
    run = draftsmith.run("mtp", **arguments)
    assert set(loaded) == {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}
    assert "shipped" in json.loads((run / "report/report.json").read_text())["rivals"]
    assert mtp_targets.read_tensors(run / "export-vllm").keys() == mtp_targets.read_tensors(target).keys()

    double.shutdown()  # A finished run needs no server.
    double.server_close()
    draftsmith.run("mtp", **arguments)


def test_one_request_writes_a_response_and_fills_the_cache_for_every_epoch(served, double, storage):
    keys = {"corpus__keep_states_gb": 1, "train__max_steps": 20, "corpus__shard_rows": 8, "drafter__wired": False}
    arguments = served("eagle3", **keys)
    double.faults = {9: "not finite"}.get
    run = draftsmith.train_drafter("eagle3", **arguments)
    # Two requests are probes, and one file is asked for again.
    assert sorted(body["max_tokens"] for body in double.asked) == [1, 1, 8, *[12] * 20]
    captured = {path.name: load_file(path)["states"] for path in run.glob("corpus/states-v1/*/shard-*")}

    shutil.rmtree(run / "corpus/states-v1")
    draftsmith.train_drafter("eagle3", **arguments | {"corpus": run, "out": run.with_name("again")})
    assert len(double.asked) == 23 + 2 + 20 and names_in(storage) == STRANGERS
    for path in run.glob("corpus/states-v1/*/shard-*"):
        was_run = captured[path.name].any(-1)  # A response's last token never is.
        assert (~was_run).sum() in (8, 4)
        torch.testing.assert_close(captured.pop(path.name)[was_run], load_file(path)["states"][was_run])
    assert not captured


def test_bad_files_are_asked_for_again_and_counted_and_late_ones_are_waited_for(served, double, storage, caplog):
    arguments = served("medusa", eval__policy="chain:2")
    draftsmith.build_corpus("medusa", **arguments)
    assert names_in(storage) == STRANGERS
    double.asked.clear()
    kinds = ["missing", "short", "not finite", "other tokens", "truncated", "late", "cut", "late", "cut"]
    double.faults = dict(zip(range(3, 99, 2), kinds, strict=False)).get
    run = draftsmith.train_drafter("medusa", **arguments)
    assert json.loads((run / "stages/draft/stage.json").read_text())["result"]["server"]["bad_files"] == 5
    for fault in ("is missing", "is short", "has values that are not finite", "is for other tokens", "cannot be read"):
        assert re.search(rf"asked for again, because .*{fault}[^(]* \(1x\)", caplog.text)
    assert names_in(storage) == STRANGERS
    assert_same_weights_as_live("medusa", arguments)


def test_repeated_failure_stops_the_run_with_a_checkpoint_and_a_rerun_goes_on(served, double, storage, caplog):
    arguments = served("medusa", server={"concurrency": 1}, eval__policy="chain:2")
    run = draftsmith.build_corpus("medusa", **arguments)
    double.asked.clear()
    double.faults = lambda number: "short" if number > 14 else None
    with pytest.raises(DraftsmithError, match="no usable hidden states in 4 tries: the last file is short"):
        draftsmith.train_drafter("medusa", **arguments)
    assert [path.name for path in run.glob("stages/draft/checkpoint-*")] == ["checkpoint-3"]
    assert names_in(storage) == STRANGERS
    double.faults = lambda number: None
    draftsmith.train_drafter("medusa", **arguments)
    assert_same_weights_as_live("medusa", arguments)


def test_requests_run_ahead_of_the_step_that_needs_them(served, double, monkeypatch):
    arguments = served("medusa", server={"concurrency": 6}, train__heldout_rows=0, eval__policy="chain:2")
    draftsmith.build_corpus("medusa", **arguments)
    double.asked.clear()

    def wait_in_the_first_step(*_):
        deadline = time.monotonic() + 30
        while len(double.asked) < 2 + 9 and time.monotonic() < deadline:
            time.sleep(0.01)
        raise InterruptedError

    monkeypatch.setattr("draftsmith.train.loop.summed_loss", wait_in_the_first_step)
    with pytest.raises(InterruptedError):
        draftsmith.train_drafter("medusa", **arguments)
    assert 2 + 8 <= len(double.asked) <= 2 + 9  # the probes, this step and two more, of which one may be short


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "crash"])
def test_no_file_stays_after_a_stop_or_after_a_crash_and_a_rerun(served, double, storage, tmp_path, number):
    arguments = served("medusa", eval__policy="chain:2", train__save_steps=1, train__heldout_rows=0)
    double.asked.clear()
    # A stop comes while responses are generated, and a crash in training.
    first_stalled = 10 if number == signal.SIGTERM else 2 + 20 + 10
    double.faults = lambda count: "stalled" if count >= first_stalled else None
    script = f"import draftsmith; draftsmith.train_drafter('medusa', **{json.dumps(arguments, default=str)})"
    with subprocess.Popen([sys.executable, "-c", f"null = None; {script}"]) as process:
        while len(double.asked) < first_stalled + 4:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(number)
    if number == signal.SIGTERM:
        assert process.returncode == 75 and names_in(storage) == STRANGERS
    else:
        assert len(names_in(storage)) >= len(STRANGERS) + 5
    double.faults = lambda count: None
    draftsmith.train_drafter("medusa", **arguments)
    assert names_in(storage) == STRANGERS
    assert_same_weights_as_live("medusa", arguments)


def test_the_server_may_see_the_folder_under_another_path(served, double, storage):
    arguments = served("medusa", eval__policy="chain:2")
    double.returned_path = lambda path: f"/in/its/container/{path.name}"
    draftsmith.train_drafter("medusa", **arguments)
    assert names_in(storage) == STRANGERS


def test_nothing_is_read_or_deleted_but_the_requests_own_file_in_the_folder(storage, tmp_path, double):
    shared = SharedStorage(storage, "run")
    with shared.request() as request_id:
        outside = tmp_path / f"{request_id}.safetensors"
        link = storage / f"link-{request_id}.safetensors"
        save_file({"hidden_states": torch.ones(1)}, outside)
        link.symlink_to(outside)
        for path in (outside, storage / ".." / outside.name, link, storage / STRANGERS[0], storage, None):
            with pytest.raises(BadFileError, match=r"is missing|not named after its request"):
                shared.take(request_id, path, timeout=1)
    shared.clear()
    assert outside.exists() and names_in(storage) == STRANGERS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0-2-3-4": "0-1-2-4", "0, 2, 3, 4": "0, 1, 2, 4"}, r"extracts the layers \[0, 1, 2, 4\], not \[0, 2, 3, 4\]"),
        ({"hidden-states-0-2-3-4": "mine", "0, 2, 3, 4": "0, 2, 4"}, "sends 3 hidden states"),
        ({"hidden-states-0-2-3-4": "mine", "0, 2, 3, 4": "0, 1, 2, 3"}, "its last layer ID is not 4"),
        ({"target --served": "other --served"}, "serves another model"),
        ({"--kv-transfer-config": "--tensor-parallel-size"}, "does not extract hidden states"),
        ({"my states": "elsewhere"}, "the last file is missing from"),
    ],
)
def test_the_probe_refuses_a_wrong_server_before_any_work(served, double, tmp_path, changes, message):
    def edit(command):
        for old, new in changes.items():
            assert old in command
            command = command.replace(old, new)
        return command

    tiny.save(tmp_path / "other", seed=1, num_hidden_layers=4)
    target = tiny.save(tmp_path / "target", num_hidden_layers=4)
    arguments = served("eagle3", edit, target=target, drafter__feature_layers=[0, 2, 3])
    with pytest.raises(DraftsmithError, match=message):
        draftsmith.run("eagle3", **arguments)
    assert not (tmp_path / "run/corpus").exists() and all(body["max_tokens"] < 12 for body in double.asked)


def test_one_server_may_extract_more_layers_than_a_run_reads(served, tmp_path):
    def widen(command):
        return command.replace("states-1-4", "states-0-1-3-4").replace("[1, 4]", "[0, 1, 3, 4]")

    arguments = served(
        "eagle3", widen, target=tiny.save(tmp_path / "t", num_hidden_layers=4), drafter__feature_layers=[1]
    )
    draftsmith.train_drafter("eagle3", **arguments)
    assert_same_weights_as_live("eagle3", arguments)


def test_a_conversation_that_fills_the_servers_context_is_still_trained_on(served, tmp_path):
    prompts = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": f"{n}" + "?" * 100} for n in range(9)])
    arguments = served(
        "medusa", lambda command: f"{command} --max-model-len 128", prompts=prompts, eval__policy="chain:2"
    )
    assert_same_weights_as_live("medusa", arguments | {"out": draftsmith.run("medusa", **arguments)})


def test_a_server_that_is_not_running_gets_its_command_printed(served, double):
    arguments = served("medusa", server={"retries": 0})
    double.shutdown()
    double.server_close()
    with pytest.raises(DraftsmithError, match=r"did not answer at all.*\nvllm serve .*extract_hidden_states"):
        draftsmith.run("medusa", **arguments)
    assert "extract_hidden_states" in (arguments["out"] / "serve-hidden-states.sh").read_text()


@pytest.mark.parametrize(
    ("recipe", "keys", "message"),
    [
        ("kangaroo", {}, "runs the target's first layers"),
        ("medusa2", {}, "fine-tunes the target's layers"),
        ("distillspec", {}, "cut from the target's layers"),
        ("medusa", {"eval__policy": "chains:2x2"}, "cannot be replayed"),
    ],
)
def test_what_needs_the_targets_layers_is_refused_at_once(served, double, tmp_path, recipe, keys, message):
    with pytest.raises(DraftsmithError, match=message):
        served(recipe, **keys)
    assert not double.asked and not (tmp_path / "run").exists()
