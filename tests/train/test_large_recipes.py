"""The recipes for an 8B target run on a tiny model of its architecture."""

import json

import pytest
from helpers import tiny

import draftsmith
from draftsmith.config.loader import built_in_recipes, load_recipe

LARGE = [name for name in built_in_recipes() if name.startswith("large/")]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    shape = {"family": "qwen3", "head_dim": 16}
    return tiny.save(folder / "target", num_hidden_layers=8, **shape), tiny.save(folder / "draft", seed=1, **shape)


@pytest.mark.parametrize("name", LARGE)
def test_it_prints_its_plan_and_trains_two_steps(name, qwen3, job, caplog, monkeypatch):
    caplog.set_level("INFO", "draftsmith")
    monkeypatch.setattr("draftsmith.pipeline.summary.free_disk", lambda path: 10**13)
    recipe = load_recipe(name, {})
    models = {"target": qwen3[0], "draft": recipe.draft and qwen3[1]}
    text = {f"stages.{stage}.text": job()["prompts"] for stage in recipe.stages if recipe.stage(stage).text}
    small = text and text | {"train.text_column": "prompt", "drafter.width": 64}
    draftsmith.run(name, **job(prompts=None, dry_run=True, **models) | {"overrides": small})
    assert f"{recipe.corpus.rows:,} prompts" in caplog.text
    small |= {"train.max_steps": 2, "train.batch_rows": 8, "eval.tuning_rows": 2}
    run = draftsmith.train_drafter(name, **job(overrides=small, **models))
    results = [json.loads(path.read_text())["result"] for path in run.glob("stages/*/stage.json")]
    assert [(result["steps"], result["skipped_steps"]) for result in results] == [(2, 0)] * len(recipe.stages)
