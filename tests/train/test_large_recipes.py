"""The recipes for an 8B target, on a tiny model of its architecture; and how a recipe extends another."""

import json

import pytest
import tiny

import draftsmith
from draftsmith.config.loader import built_in_recipes, load_recipe

LARGE = [name for name in built_in_recipes() if name.startswith("large/")]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("qwen3"), {"family": "qwen3", "head_dim": 16}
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


@pytest.mark.parametrize("name", ["large/medusa", "large/hydra++"])
def test_a_run_that_trained_on_the_whole_vocabulary_keeps_it(name, qwen3, job, tmp_path):
    """These recipes once had no draft vocabulary."""

    def vocab_size(function, **overrides):
        keys = {"eval.policy": "chain:2", "train.batch_rows": 8} | overrides
        run = function(name, **job(target=qwen3[0], draft=None, overrides=keys))
        return load_recipe(run / "recipe.yaml", {}).drafter.vocab_size

    whole = {"drafter.vocab_size": None}
    assert vocab_size(draftsmith.build_corpus, **whole) is None
    assert vocab_size(draftsmith.build_corpus) == 32_000  # nothing was trained, so nothing would be lost
    assert vocab_size(draftsmith.train_drafter, **whole) is None
    assert vocab_size(draftsmith.train_drafter) is None
    with pytest.raises(draftsmith.DraftsmithError, match="vocab_size was None, is 50"):
        vocab_size(draftsmith.train_drafter, **{"drafter.vocab_size": 50})


def test_a_recipe_changes_only_the_keys_that_it_states(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: large/dspark\nseed: 7\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain: {objective: {jsd: 1}, epochs: 2}\n")
    recipe = load_recipe(tmp_path / "mine.yaml", {})
    assert (recipe.name, recipe.seed, recipe.drafter.family, recipe.corpus.rows) == ("mine", 7, "dspark", 1_300_000)
    assert (recipe.train.objective, recipe.train.epochs, recipe.train.batch_rows) == ({"jsd": 1}, 2, 512)


@pytest.mark.parametrize(("base", "message"), [("mine.yaml", "in a circle"), ("egle3", "Did you mean eagle3")])
def test_a_base_that_cannot_be_is_refused(tmp_path, base, message):
    (tmp_path / "mine.yaml").write_text(f"extends: {base}\n")
    with pytest.raises(draftsmith.DraftsmithError, match=message):
        load_recipe(tmp_path / "mine.yaml", {})
