"""A recipe can extend another."""

import pytest

from draftsmith import DraftsmithError
from draftsmith.config.loader import load_recipe


def test_a_recipe_changes_only_the_keys_that_it_states(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: large/dspark\nseed: 7\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain: {objective: {jsd: 1}, epochs: 2}\n")
    recipe = load_recipe(tmp_path / "mine.yaml", {})
    assert (recipe.name, recipe.seed, recipe.drafter.family, recipe.corpus.rows) == ("mine", 7, "dspark", 1_300_000)
    assert (recipe.train.objective, recipe.train.epochs, recipe.train.batch_rows) == ({"jsd": 1}, 2, 512)


@pytest.mark.parametrize(("base", "message"), [("mine.yaml", "in a circle"), ("egle3", "Did you mean eagle3")])
def test_a_circular_or_unknown_base_is_refused(tmp_path, base, message):
    (tmp_path / "mine.yaml").write_text(f"extends: {base}\n")
    with pytest.raises(DraftsmithError, match=message):
        load_recipe(tmp_path / "mine.yaml", {})
