import pytest
import tiny
import torch
from run_folder import heldout

import draftsmith
from draftsmith.corpus.hidden_state_cache import HiddenStateCache
from draftsmith.corpus.reader import Corpus
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.train.dataset import CorpusDataset


def test_states_kept_from_generation_are_the_targets_for_every_row(job, models, tmp_path, monkeypatch):
    # Rows move up as others finish, share an opening, and may have two turns.
    rows = [{"turns": [f"a long opening {n}" + "?" * n, "and?"][: 1 + n % 2]} for n in range(12)]
    prompts = tiny.write_rows(tmp_path / "turns.jsonl", rows)
    settings = {"corpus__batch_size": 3, "corpus__shard_rows": 5, "drafter__feature_layers": [1, 0]}
    monkeypatch.setattr(LanguageModel, "read", lambda *_: pytest.fail("the target read its text again"))
    run = draftsmith.train_drafter("eagle3", **job(draft=None, prompts=prompts, **settings))
    kept = HiddenStateCache(run / "corpus", ModelSpec(models["target"], tiny.hardware()), [1, 0], 1e9)
    rows = CorpusDataset(Corpus(run), 99, 0, seed=0, states=kept).rows(0)
    assert len(rows) >= 12
    for row in rows:
        states = tiny.model().model(torch.tensor([row.token_ids]), output_hidden_states=True).hidden_states
        expected = torch.cat([states[1], states[0], states[2]], -1)[0, :-1]
        torch.testing.assert_close(row.states[:-1].float(), expected, atol=1e-3, rtol=0.01)


def test_kept_and_live_losses_agree_and_one_corpus_serves_both_where_it_lies(job, tmp_path, caplog):
    caplog.set_level("INFO", "draftsmith")
    corpus = draftsmith.build_corpus("distillspec", **job())
    shared = {"draft": None, "corpus": corpus}
    live = draftsmith.train_drafter("eagle3", **job(out=tmp_path / "live", corpus__keep_states_gb=1e-6, **shared))
    assert "is over corpus.keep_states_gb" in caplog.text and not list(corpus.rglob("*.safetensors"))
    kept = draftsmith.train_drafter("eagle3", **job(out=tmp_path / "kept", **shared))
    assert heldout(kept) == pytest.approx(heldout(live), rel=0.01) and heldout(kept) != heldout(live)
    size = sum(path.stat().st_size for path in corpus.rglob("*.safetensors"))
    stated = float(caplog.text.split("kept beside the corpus: ")[1].split(" kB")[0])
    assert size == pytest.approx(1000 * stated, rel=0.01)
    assert not list(kept.rglob("*.parquet"))


def test_states_that_the_disk_cannot_hold_are_refused_first(job, monkeypatch):
    monkeypatch.setattr("draftsmith.pipeline.summary.free_disk", lambda path: 10**9)
    with pytest.raises(draftsmith.DraftsmithError, match="disk is too full"):
        draftsmith.run("eagle3", **job(draft=None, prompts=None, corpus__rows=10**6))


def test_a_damaged_file_of_states_is_named(job, tmp_path):
    run = draftsmith.train_drafter("eagle3", **job(draft=None))
    next(run.glob("corpus/*/*/*last*")).write_bytes(b"cut")
    with pytest.raises(draftsmith.DraftsmithError, match=r"last\.safetensors is damaged"):
        draftsmith.train_drafter("eagle3", **job(draft=None, corpus=run, out=tmp_path / "b"))
