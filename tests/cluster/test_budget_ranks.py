"""Each rank times its own device, and all must follow the same sizes."""

import json
import signal

from helpers.launching import drive, observations, tiny_job


def test_two_ranks_agree_on_a_budgets_sizes_and_keep_them_through_a_kill(models, tmp_path):
    job = tiny_job(models, tmp_path, "auto", overrides={"budget": "3m", "corpus.more_prompts": False})
    keys = job["arguments"]["overrides"]
    for key in [key for key in keys if key.endswith(("max_steps", "epochs")) or key == "corpus.rows"]:
        del keys[key]
    run = tmp_path / "auto"

    assert drive(tmp_path, [job | {"signal_at": 3, "signal": signal.SIGKILL}], "ddp", check=False).returncode
    sizes = (run / "recipe.yaml").read_text()
    steps = json.loads((run / "stages/draft/stage.json").read_text())["budget_steps"]
    drive(tmp_path, [job], "ddp")

    assert (run / "recipe.yaml").read_text() == sizes
    assert json.loads((run / "stages/draft/stage.json").read_text())["budget_steps"] == steps
    assert observations(job, 0)["steps"] == observations(job, 1)["steps"] and observations(job, 1)["steps"][0] == 3
    assert json.loads((run / "report/report.json").read_text())["processes"] == 2
