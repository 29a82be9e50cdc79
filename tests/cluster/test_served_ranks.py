"""Two ranks train on the hidden states of a test double of vLLM."""

import json
import shlex
import signal

import torch
from helpers import vllm_double
from helpers.launching import drive, observations, tiny_job
from safetensors.torch import load_file

import draftsmith


def test_two_ranks_train_the_live_targets_weights_through_a_kill_late_files_and_cut_connections(
    models, tmp_path, caplog
):
    storage = tmp_path / "states"
    keys = {"corpus.keep_states_gb": 0, "stages.draft.max_steps": 6}
    with vllm_double.listening() as double:
        server = {"url": double.url, "shared_storage_path": str(storage), "concurrency": 6}
        job = tiny_job(models, tmp_path, "eagle3", overrides=keys | {"corpus.server": server})
        with caplog.at_level("INFO", "draftsmith"):
            draftsmith.run("eagle3", **job["arguments"], dry_run=True)
        double.start(shlex.split(next(line for line in caplog.text.splitlines() if line.startswith("vllm")))[1:])
        double.faults = lambda number: {0: "late", 7: "cut", 11: "short"}.get(number % 19)

        assert drive(tmp_path, [job | {"signal_at": 3, "signal": signal.SIGKILL}], "ddp", check=False).returncode
        drive(tmp_path, [job], "ddp")
    run = tmp_path / "eagle3"
    assert observations(job, 1)["steps"] == [3, 4, 5, 6] and not [*storage.iterdir()]
    assert len({body["request_id"].split("-")[2] for body in double.asked}) == 4  # each rank of each launch asked
    assert json.loads((run / "report/report.json").read_text())["processes"] == 2

    live = draftsmith.train_drafter(
        "eagle3", **tiny_job(models, tmp_path, "eagle3", "live", keys)["arguments"], corpus=run
    )
    ours, theirs = (load_file(folder / "stages/draft/checkpoint-6/model.safetensors") for folder in (run, live))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
