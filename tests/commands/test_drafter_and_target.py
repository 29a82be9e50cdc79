"""A drafter is checked against its target, and a recipe against both, before any work."""

import shutil

import pytest
from helpers import tiny

import draftsmith


@pytest.fixture(scope="module")
def drafter(models, tmp_path_factory):
    overrides = {"corpus.rows": 4, "corpus.max_new_tokens": 6, "train.max_steps": 1, "runtime.device": "cpu"}
    out = tmp_path_factory.mktemp("dspark")
    return draftsmith.train_drafter("dspark", target=models["target"], out=out, overrides=overrides) / "drafter"


@pytest.mark.parametrize(
    ("settings", "theirs", "ours"),
    [
        ({"hidden_size": 48}, "width 32", "width 48"),
        ({"vocab_size": 128}, "vocabulary 100", "vocabulary 128"),
        ({"num_hidden_layers": 3}, "layers 2", "layers 3"),
        ({"reverse": True}, "tokenizer", "tokenizer"),
    ],
)
def test_a_target_of_another_shape_is_refused_naming_both(
    drafter, models, tmp_path, monkeypatch, settings, theirs, ours
):
    other = tiny.save(tmp_path / "other", **settings)
    tiny.forbid_loading(monkeypatch)
    with pytest.raises(draftsmith.DraftsmithError) as refusal:
        draftsmith.generate(other, drafter, prompt="hi")
    assert f"{models['target']} ({theirs}" in str(refusal.value) and f"{other} ({ours}" in str(refusal.value)


def test_the_same_shape_with_other_weights_works_with_a_warning(drafter, tmp_path, caplog):
    other = tiny.save(tmp_path / "other", seed=5)
    options = {"prompt": "hi", "max_new_tokens": 9, "dtype": "float32"}
    assert draftsmith.generate(other, drafter, **options)[0].text == draftsmith.generate(other, **options)[0].text
    assert "was trained for other weights" in caplog.text


@pytest.mark.parametrize("name", ["architecture.json", "model.safetensors", "acceptance_head.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:40])])
def test_a_missing_or_damaged_file_is_named(drafter, tmp_path, name, damage):
    damage(shutil.copytree(drafter, tmp_path / "copy") / name)
    with pytest.raises(draftsmith.DraftsmithError, match=name):
        draftsmith.generate(drafter=tmp_path / "copy", prompt="hi")


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("kangaroo", {"drafter__exit_layer": 2}, "exit_layer is 2, and the target has 2 layers"),
        ("kangaroo", {"drafter__exit_layer": 0}, "set it from 1 to 1"),
        ("eagle3", {"drafter__feature_layers": [0, 2]}, "feature_layers has 2"),
        ("medusa", {"drafter__anchors": 4}, "anchors does not apply to the family medusa"),
        ("medusa", {"train__on_policy": 0.5}, "cannot generate without its target"),
        ("distillspec", {"draft": "DRAFT", "train__part": "drafter_and_target"}, "gains nothing"),
        ("medusa", {"train__part": "acceptance_head"}, "no hidden state for each draft token"),
        ("medusa", {"eval__policy": "chain:3,risk=0.5"}, "needs an acceptance head"),
        ("medusa", {"draft": "DRAFTER"}, "is of the family dspark, and this recipe trains medusa"),
        ("medusa", {"train__objective": {"mse": 1}}, "'forward_kl'"),
        ("medusa2", {"stages__joint__start_from": "later"}, "not an earlier stage"),
        ("fastdraft", {"stages__pretrain__text": "absent.txt"}, "no file at absent.txt"),
        ("fastdraft", {"stages__pretrain__text": "PROMPTS"}, "its columns are prompt"),
        ("fastdraft", {}, "hf:HuggingFaceFW.*Couldn.t reach"),
        ("fastdraft", {"drafter__width": 100}, "multiple of 64"),
        ("online", {"draft": "DRAFTER", "prompts": None}, "Pass --prompts"),
    ],
)
def test_a_mistake_is_refused_before_any_work(job, drafter, tmp_path, monkeypatch, recipe, settings, message):
    places = {"DRAFTER": str(drafter), "DRAFT": job()["draft"], "PROMPTS": job()["prompts"]}
    settings = {"draft": None} | {key: places.get(str(value), value) for key, value in settings.items()}
    tiny.forbid_loading(monkeypatch)
    with pytest.raises(draftsmith.DraftsmithError, match=message):
        draftsmith.run(recipe, **job(**settings))
    assert not (tmp_path / "run").exists()


def test_a_target_that_cannot_be_decoded_is_trained_against_unless_decoding_follows(job, tmp_path):
    corpus = draftsmith.build_corpus("medusa", **job(draft=None, out=tmp_path / "other"))
    arguments = {"target": tiny.save(tmp_path / "target", **tiny.UNDECODABLE), "draft": None, "corpus": corpus}
    fixed_policy = {"eval__policy": "chain:2", **arguments}
    for function, keywords in ((draftsmith.run, fixed_policy), (draftsmith.train_drafter, arguments)):
        with pytest.raises(draftsmith.DraftsmithError, match=r"Cannot decode with .*`draftsmith train`"):
            function("medusa", **job(**keywords))
        assert not (tmp_path / "run/stages").exists()
    run = draftsmith.train_drafter("medusa", **job(**fixed_policy))
    assert (run / "drafter/model.safetensors").exists()
