"""`--extend` goes on from a finished run, and `--corpus` takes several."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import tiny
from helpers.corpora import column, prompt_keys
from safetensors.torch import load_file, save_file

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus.hidden_states import LiveSource
from draftsmith.corpus.reader import Corpus
from draftsmith.drafters.record import read_record
from draftsmith.pipeline.run import Run
from draftsmith.train.dataset import CorpusDataset
from draftsmith.train.loop import TrainingLoop


def files(folder):
    paths = (path for path in folder.rglob("[!.]*") if path.is_file() and ".locks" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def questions(path, numbers):
    return tiny.write_rows(Path(path), [{"prompt": f"question {n}"} for n in numbers])


def report(run):
    return json.loads((run / "report/report.json").read_text())


@pytest.fixture
def arguments(job, tmp_path):
    prompts = questions(tmp_path / "traffic.jsonl", range(20))
    return job(draft=None, prompts=prompts, corpus__shard_rows=8, eval__timed_rows=0)


def test_new_prompts_add_to_the_corpus_and_training_goes_on_from_the_drafter(arguments, monkeypatch):
    run = draftsmith.run("eagle3", **arguments, engine="vllm")
    before = {name: files(run / name) for name in ("drafter", "report", "export-vllm")}
    first_examples = column(run, "token_ids")
    questions(arguments["prompts"], range(32))
    with pytest.raises(DraftsmithError, match=r"traffic.jsonl\)\. Pass another --out, or --extend to go on"):
        draftsmith.run("eagle3", **arguments, engine="vllm")

    with monkeypatch.context() as patch:
        patch.delattr(LiveSource, "read_one")  # The cache of the earlier examples is used again.
        draftsmith.train_drafter("eagle3", **arguments, engine="vllm", extend=True)
    draftsmith.run("eagle3", **arguments, engine="vllm", extend=True)
    assert {name: files(run / "earlier-1" / name) for name in before} == before
    assert column(run, "token_ids")[:20] == first_examples and len(set(prompt_keys(run))) == len(Corpus(run)) == 32
    heldout = CorpusDataset(Corpus(run), 2, 32, seed=0).heldout()
    assert len(heldout) == 3 and not any(example.token_ids in first_examples for example in heldout)
    assert "frozen" in report(run)["rivals"] and (run / "export-vllm/serve.sh").exists()
    assert files(run / "drafter") != before["drafter"]

    after = files(run / "drafter")
    for extend in (True, False):
        draftsmith.run("eagle3", **arguments, engine="vllm", extend=extend)
        assert files(run / "drafter") == after


def test_it_starts_from_the_earlier_weights(arguments):
    run = draftsmith.train_drafter("medusa", **arguments)
    draftsmith.train_drafter(out=run, extend=True, overrides={"train.learning_rate": 1e-12})
    earlier, now = (load_file(folder / "drafter/model.safetensors") for folder in (run / "earlier-1", run))
    torch.testing.assert_close(now, earlier)
    assert column(run, "token_ids") == column(run / "earlier-1", "token_ids")


def test_more_rows_are_a_total_and_the_target_writes_other_prompts_each_time(arguments, caplog):
    caplog.set_level("INFO", "draftsmith")
    arguments["overrides"]["corpus.rows"] = 10
    run = draftsmith.train_drafter("medusa", **arguments | {"prompts": None})
    assert draftsmith.estimate(out=run, extend=True, overrides={"corpus.rows": 16})["estimate"]["prompts"] == 16
    for rows in (16, 24):
        draftsmith.train_drafter(out=run, extend=True, overrides={"corpus.rows": rows})
        assert len(set(prompt_keys(run))) == len(Corpus(run)) == rows
    assert [len(Corpus(run / f"earlier-{number}")) for number in (1, 2)] == [10, 16]
    assert "Added, if they are new: 6 prompts" in caplog.text


def test_a_recipe_file_that_extends_no_other_is_asked_for_again(arguments, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(json.dumps({"target": str(arguments["target"]), "drafter": {"family": "medusa"}}))
    run = draftsmith.train_drafter(recipe, **arguments)
    more = {"out": run, "extend": True, "prompts": questions(tmp_path / "more.jsonl", range(20, 24))}
    with pytest.raises(DraftsmithError, match="Pass it as --recipe"):
        draftsmith.train_drafter(**more)
    assert len(Corpus(draftsmith.train_drafter(recipe, **more))) > len(Corpus(run / "earlier-1"))


def test_a_new_version_of_the_target_answers_the_prompts_again(arguments, tmp_path):
    target = shutil.copytree(arguments["target"], tmp_path / "target")
    arguments["target"] = target
    run = draftsmith.run("eagle3", **arguments)
    weights = load_file(target / "model.safetensors")
    noisy = {name: weight + 0.3 * weight.std() * torch.randn_like(weight) for name, weight in weights.items()}
    save_file(noisy, target / "model.safetensors", {"format": "pt"})
    with pytest.raises(DraftsmithError, match=r"the weights of .*target\)\. Pass another --out, or --extend"):
        draftsmith.run("eagle3", **arguments)
    draftsmith.run("eagle3", **arguments, extend=True)
    fresh = draftsmith.build_corpus("eagle3", **arguments | {"out": tmp_path / "fresh"})
    assert column(run, "token_ids") == column(fresh, "token_ids") != column(run / "earlier-1", "token_ids")
    assert report(run)["target_revision"] != report(run / "earlier-1")["target_revision"]
    assert "frozen" in report(run)["rivals"]


@pytest.mark.parametrize("total", [60, 100])
def test_the_report_holds_out_no_prompt_that_the_earlier_drafter_was_trained_on(arguments, total):
    arguments |= {"prompts": questions(arguments["prompts"], range(60)), "eval_prompts": None}
    run = draftsmith.run("medusa", **arguments)
    questions(arguments["prompts"], range(total))
    draftsmith.run(out=run, extend=True, overrides={"train.max_steps": 4})
    earlier, now = ({each["prompt_key"] for each in report(folder)["by_prompt"]} for folder in (run / "earlier-1", run))
    assert len(now) == total // 10 and not now & set(prompt_keys(run)) and len(Corpus(run)) == total - len(now)
    assert (now == earlier) == (total == 60)


def test_an_interrupted_extension_resumes(arguments, monkeypatch, tmp_path):
    run = draftsmith.train_drafter("medusa", **arguments)
    twin = shutil.copytree(run, tmp_path / "twin")
    more = questions(tmp_path / "more.jsonl", range(40, 50))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingLoop, "run", lambda loop: (_ for _ in ()).throw(KeyboardInterrupt))
        draftsmith.train_drafter(out=run, prompts=more, extend=True)
    with pytest.raises(DraftsmithError, match="this one has no drafter yet"):
        draftsmith.train_drafter(out=run, prompts=arguments["prompts"], extend=True)
    for out in (run, twin):
        draftsmith.train_drafter(out=out, prompts=more, extend=True)
    assert (run / "drafter/model.safetensors").read_bytes() == (twin / "drafter/model.safetensors").read_bytes()
    assert len(Corpus(run)) == 30 and not (run / "earlier-2").exists()


@pytest.mark.parametrize("lost", ["by the first release", "right after the move"])
def test_without_its_run_json_a_folder_still_passes_its_inputs_on(arguments, tmp_path, monkeypatch, lost):
    run = draftsmith.train_drafter("medusa", **arguments)
    questions(arguments["prompts"], range(24))
    if lost == "by the first release":
        (run / "run.json").unlink()
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Run, "_save_inputs", lambda run: (_ for _ in ()).throw(KeyboardInterrupt))
            draftsmith.train_drafter(out=run, extend=True)
    draftsmith.train_drafter(out=run, extend=True, overrides={"train.max_steps": 3, "corpus.max_new_tokens": 12})
    record = read_record(str(run / "drafter"))
    assert (record.family, record.target, len(Corpus(run))) == ("medusa", arguments["target"], 24)


def test_a_pruned_draft_model_goes_on_at_its_own_learning_rate(arguments):
    arguments["overrides"]["draft"] = None
    run = draftsmith.train_drafter("distillspec", **arguments)
    draftsmith.train_drafter(out=run, extend=True, overrides={"train.max_steps": 4})
    assert json.loads((run / "stages/draft/stage.json").read_text())["inputs"]["train.learning_rate"] == 1e-3


def test_bad_input_and_a_dry_run_move_nothing(arguments, tmp_path, caplog):
    caplog.set_level("INFO", "draftsmith")
    with pytest.raises(DraftsmithError, match="holds none"):
        draftsmith.run(**arguments, extend=True)
    run = draftsmith.train_drafter("medusa", **arguments)
    before = files(run)
    more = questions(tmp_path / "more.jsonl", range(40, 50))
    refused = {
        "is of the family medusa": {"recipe": "eagle3"},
        "Leave out --draft": {"draft": arguments["target"]},
        "more than once": {"prompts": "-"},
        "own corpus anyway": {"corpus": run},
        "no-such.jsonl": {"prompts": tmp_path / "no-such.jsonl"},
    }
    for message, options in refused.items():
        with pytest.raises(DraftsmithError, match=message):
            draftsmith.run(**{"out": run, "prompts": more, "extend": True} | options)
    draftsmith.run(out=run, prompts=more, extend=True, dry_run=True)
    assert "the earlier run's 20 examples" in caplog.text and ".trial" not in caplog.text
    assert files(run) == before and not (run / ".trial").exists()


def test_an_extension_takes_no_permission_from_the_folder(arguments):
    run = draftsmith.train_drafter("medusa", **arguments, trust_remote_code=True)
    draftsmith.train_drafter(out=run, extend=True, overrides={"train.max_steps": 4})
    assert "trust_remote_code: false" in (run / "recipe.yaml").read_text()


@pytest.mark.parametrize("recipe", ["distillspec", "adaspec", "dflash", "mtp"])
def test_other_methods_go_on_too(arguments, models, recipe):
    draft = models["draft"] if recipe.endswith("spec") else None
    run = draftsmith.train_drafter(recipe, **arguments | {"draft": draft})
    questions(arguments["prompts"], range(24))
    draftsmith.train_drafter(out=run, extend=True)
    assert len(Corpus(run)) == 24 and files(run / "drafter") != files(run / "earlier-1/drafter")


def test_several_corpora_are_trained_on_as_one(arguments, tmp_path):
    def corpus(name, numbers):
        prompts = questions(tmp_path / f"{name}.jsonl", numbers)
        return draftsmith.build_corpus("eagle3", **arguments | {"prompts": prompts, "out": tmp_path / name})

    a, b, c = corpus("a", range(10)), corpus("b", range(10, 30)), corpus("c", range(30, 35))
    arguments["prompts"] = None
    run = draftsmith.run("eagle3", **arguments, corpus=[a, b / "corpus", a])
    assert column(run, "token_ids") == column(a, "token_ids") + column(b, "token_ids")
    assert report(run)["corpus"]["tokens"] == sum(map(len, column(run, "token_ids")))
    assert f"--corpus {run / 'corpus'}" in report(run)["command"]
    with pytest.raises(DraftsmithError, match="--corpus has changed"):
        draftsmith.run("eagle3", **arguments, corpus=[a, c])
    draftsmith.train_drafter("eagle3", **arguments, corpus=[a, b, c], extend=True)
    d = corpus("d", range(35, 38))
    draftsmith.train_drafter("eagle3", **arguments, corpus=[a, b, c, d], extend=True)
    assert prompt_keys(run) == [key for each in (a, b, c, d) for key in prompt_keys(each)]
