"""The sources of hidden states, and the disk cache behind one of them."""

import re

import pytest
import torch
from helpers import tiny
from helpers.run_folder import heldout
from safetensors.torch import load_file

import draftsmith
from draftsmith.config.loader import load_recipe
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.hidden_states import CachedSource, LiveSource
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import SINGLE_PROCESS
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.pipeline.training_stage import StageInputs, TrainingStage
from draftsmith.train.dataset import CorpusDataset
from draftsmith.train.distillation import DistillationTask


def all_examples(run):
    return CorpusDataset(Corpus(run), batch_size=99, heldout_size=0, seed=0).examples(0)


def forbid_the_targets_forward_pass(monkeypatch):
    monkeypatch.setattr(LanguageModel, "forward", lambda *_: pytest.fail("the target ran on its own text again"))


def test_states_cached_during_generation_are_the_targets_for_every_example(job, models, tmp_path, monkeypatch):
    # Sequences change slots as others finish, share a prefix, and may have two turns.
    rows = [{"turns": [f"a long opening {n}" + "?" * n, "and?"][: 1 + n % 2]} for n in range(12)]
    prompts = tiny.write_rows(tmp_path / "turns.jsonl", rows)
    settings = {"corpus__batch_size": 3, "corpus__shard_rows": 5, "drafter__feature_layers": [1, 0]}
    forbid_the_targets_forward_pass(monkeypatch)
    run = draftsmith.train_drafter("eagle3", **job(draft=None, prompts=prompts, **settings))
    cache = HiddenStateCache(run / "corpus", ModelSpec(models["target"], tiny.hardware()), [1, 0], 1e9)
    examples = all_examples(run)
    assert len(examples) >= 12
    for example in examples:
        states = tiny.model().model(torch.tensor([example.token_ids]), output_hidden_states=True).hidden_states
        expected = torch.cat([states[1], states[0], states[2]], -1)[0, :-1]
        cached = cache.read(example)
        found = torch.cat([cached.aux, cached.last], -1)[:-1].float()
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0.01)


def test_a_stage_trains_from_the_cache_with_only_the_embeddings_and_the_lm_head(job, models, tmp_path, monkeypatch):
    run = draftsmith.train_drafter("dspark", **job(draft=None, corpus__shard_rows=8, drafter__wired=False))
    recipe = load_recipe(run / "recipe.yaml", {})
    corpus = Corpus(run)
    spec = ModelSpec(models["target"], tiny.hardware())
    whole = LanguageModel.load(spec)
    ends = EmbeddingsAndHead(spec.load_embeddings_and_head(), spec.hardware, frozen=True)
    drafter_init = DrafterInit(recipe, spec, lambda: torch.from_numpy(corpus.response_token_counts(tiny.VOCAB)))
    cache = HiddenStateCache(corpus.folder, spec, drafter_init.info.aux_layer_ids, 1e9)
    chat = ChatTokenizer(spec, recipe.template)
    inputs = StageInputs(lambda: drafter_init.create(ends), ends, chat, corpus, cache, [], SINGLE_PROCESS)

    with monkeypatch.context() as patch:
        forbid_the_targets_forward_pass(patch)
        drafter = TrainingStage(tmp_path / "draft", recipe, {}, {}).run(inputs)
    weights, expected = (
        load_file(stage / "draft/checkpoint-3/model.safetensors") for stage in (tmp_path, run / "stages")
    )
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)

    def loss(task, examples):
        return task(task.make_batch(examples)).item()

    examples = all_examples(run)
    from_cache = DistillationTask(drafter, ends, recipe.train, CachedSource(cache.read, torch.float32))
    live_loss = loss(DistillationTask(drafter, whole, recipe.train), examples)
    assert loss(from_cache, examples) == pytest.approx(live_loss, rel=1e-3)
    shifted = [example._replace(location=example.location._replace(offset=1)) for example in examples]
    assert loss(from_cache, shifted) != pytest.approx(live_loss, rel=0.01)

    with pytest.raises(draftsmith.DraftsmithError, match="not cached"):
        from_cache.make_batch([Example([3, 4], [False, True])])
    with pytest.raises(draftsmith.DraftsmithError, match="only the embeddings and LM head are loaded"):
        DistillationTask(drafter, ends, recipe.train)


def test_cached_states_are_padded_to_the_batch_and_a_miss_runs_the_target(monkeypatch):
    target = tiny.wrap(tiny.model())
    known, other, unknown = (Example(ids, [True] * len(ids)) for ids in tiny.ragged_prompts((3, 6, 5)))
    source = CachedSource.in_memory(target, [1], [known, other])
    token_ids = torch.tensor([known.token_ids + [0] * 5, unknown.token_ids + [0] * 3])
    expected = LiveSource(target, [1]).read([known, unknown], token_ids)
    torch.testing.assert_close(source.read([known, unknown], token_ids), expected)

    forbid_the_targets_forward_pass(monkeypatch)
    cached = source.read([known, other], token_ids)
    assert cached.last.shape == cached.aux.shape == (2, 8, 32)
    torch.testing.assert_close(cached.map(lambda states: states[0, :3]), expected.map(lambda states: states[0, :3]))


def test_a_target_that_cannot_be_decoded_is_trained_against(job, tmp_path):
    target = tiny.save(tmp_path / "target", **tiny.UNDECODABLE)
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"question": f"q{n}", "answer": "yes"} for n in range(20)])
    settings = {"corpus__given_answers": 1, "eval__policy": "chain:2", "train__learning_rate": 0.01}
    run = draftsmith.train_drafter("medusa", **job(target=target, draft=None, prompts=prompts, **settings))
    before, *_, after = heldout(run)
    assert after < before
    with pytest.raises(draftsmith.DraftsmithError, match=r"Cannot decode.*attention interface"):
        draftsmith.generate(drafter=run / "drafter", prompt="q", device="cpu")


def test_cached_and_live_losses_agree_and_one_corpus_serves_both_where_it_lies(job, tmp_path, caplog):
    caplog.set_level("INFO", "draftsmith")
    corpus = draftsmith.build_corpus("distillspec", **job())
    shared = {"draft": None, "corpus": corpus}
    live = draftsmith.train_drafter("eagle3", **job(out=tmp_path / "live", corpus__keep_states_gb=1e-6, **shared))
    assert "is over corpus.keep_states_gb" in caplog.text
    assert not list(corpus.rglob("*.safetensors"))
    cached = draftsmith.train_drafter("eagle3", **job(out=tmp_path / "cached", **shared))
    assert heldout(cached) == pytest.approx(heldout(live), rel=0.01)
    assert heldout(cached) != heldout(live)
    size = sum(path.stat().st_size for path in corpus.rglob("*.safetensors"))
    stated = float(re.search(r"on disk: ([\d.]+) kB", caplog.text)[1])
    assert size == pytest.approx(1000 * stated, rel=0.01)
    assert [path.name for path in cached.rglob("*.parquet")] == ["datastore.parquet"]


def test_a_cache_that_the_disk_cannot_hold_is_refused_first(job, monkeypatch):
    monkeypatch.setattr("draftsmith.pipeline.summary.free_disk", lambda path: 10**9)
    with pytest.raises(draftsmith.DraftsmithError, match="disk is too full"):
        draftsmith.run("eagle3", **job(draft=None, prompts=None, corpus__rows=10**6, corpus__keep_states_gb=4))


def test_a_damaged_file_of_the_cache_is_named_and_written_again(job, tmp_path, caplog):
    run = draftsmith.train_drafter("eagle3", **job(draft=None))
    path = next(run.glob("corpus/*/*/*last*"))
    size = path.stat().st_size
    path.write_bytes(b"cut")
    draftsmith.train_drafter("eagle3", **job(draft=None, corpus=run, out=tmp_path / "b"))
    assert "last.safetensors is damaged" in caplog.text
    assert path.stat().st_size == pytest.approx(size, abs=8)  # The checksum's digits may differ in number.
