"""The datastore, and the drafts that it gives alone and beside a drafter."""

import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch
from helpers import tiny

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Example
from draftsmith.drafters.base import DecodeBatch
from draftsmith.drafters.datastore import NGRAM_SIZES, Calibration, Datastore, Entries, Evidence, ngrams_before
from draftsmith.drafters.families.suffix import Suffix, gather_evidence
from draftsmith.engine.request import Request
from draftsmith.export.loading import load_drafter
from draftsmith.train.dataset import CorpusDataset
from draftsmith.train.datastore_fit import build_datastore

CPU = torch.device("cpu")
OPTIONS = {"device": "cpu", "dtype": "float32", "max_new_tokens": 12}


def after(datastore, token_ids):
    """Return the entries for what follows these tokens, one for each n-gram size."""
    return datastore.find(ngrams_before(torch.tensor([*token_ids, 0]))[-1])


def as_dataset(examples):
    return SimpleNamespace(steps_per_epoch=1, examples=lambda step: examples)


def test_an_entry_holds_how_often_each_token_followed_also_after_a_round_trip(tmp_path):
    rng = random.Random(0)
    datastore = Datastore(CPU)
    followers = defaultdict(Counter)
    for _ in range(6):
        text = rng.choices(range(3), k=30)
        datastore.add_response(text[:10], text[10:])
        for position in range(10, 30):
            for size in NGRAM_SIZES:
                followers[tuple(text[position - size : position])][text[position]] += 1
    datastore.write(tmp_path / "file")
    for store in (datastore, Datastore.read(tmp_path / "file", CPU, vocab_size=3)):
        for ngram, counts in followers.items():
            entry = Entries(*(column[NGRAM_SIZES.index(len(ngram))] for column in after(store, ngram)))
            found = {int(token): float(p) for token, p in zip(entry.token_ids, entry.probs, strict=True) if p}
            assert entry.counts == counts.total()
            assert found == pytest.approx({token: n / counts.total() for token, n in counts.items()}, abs=2e-3)
        assert not after(store, [7] * 8).counts.any()


def test_a_table_that_is_larger_than_the_least_loses_no_entry_in_a_round_trip(tmp_path):
    datastore = Datastore(CPU, num_entries=100_000)
    datastore.add_response([0], random.Random(0).choices(range(1000), k=10_000))
    datastore.write(tmp_path / "file")
    assert Datastore.read(tmp_path / "file", CPU, vocab_size=1000).table.keys.equal(datastore.table.keys)


def test_of_two_ngrams_with_one_slot_the_commoner_stays():
    datastore = Datastore(CPU)
    size = len(datastore.table.keys)

    def put(keys, counts):
        successors = torch.zeros(len(keys), 4)
        datastore.put(Entries(torch.tensor(keys), torch.tensor(counts), successors, successors))
        return int(datastore.table.keys[5])

    assert put([5, 5 + size], [2.0, 3.0]) == 5 + size
    assert put([5], [1.0]) == 5 + size
    assert put([5], [4.0]) == 5


def test_votes_are_shares_of_the_weights():
    calibration = Calibration(torch.full((8, 8), 2.0).log(), torch.full((5, 6), 5.0).log())
    probs = torch.tensor([[0.5, 0.25, 0, 0]] * 5)
    evidence = Evidence(None, torch.tensor([3, 1, 0]), torch.tensor([9.0, 0, 0, 0, 0]), probs)
    # The total is 1 for no one's token, 2 for each of two matches, and 5 for one entry.
    assert calibration.votes(evidence).tolist() == pytest.approx([0.2, 0.2, 0, 0.25, 0.125] + [0] * 18)


@pytest.mark.parametrize("reliability", [0.3, 0.9])
def test_calibrated_probabilities_are_how_often_the_draft_is_right(reliability):
    rng = random.Random(0)

    def example():
        text = [rng.randrange(40)]
        while len(text) < 60:
            text.append((text[-1] + 1) % 40 if rng.random() < reliability else rng.randrange(40))
        return Example(text, [False] + [True] * 59)

    datastore = build_datastore(as_dataset([example() for _ in range(300)]), None, CPU)
    token_ids = torch.tensor([example().token_ids for _ in range(200)])
    ngrams = torch.stack([ngrams_before(row)[41] for row in token_ids])[:, None]
    evidence = gather_evidence(datastore, DecodeBatch(slice(None), token_ids, torch.full((200,), 40)), ngrams)
    is_usual = evidence.token_ids == (token_ids[:, 40, None, None] + 1) % 40
    predicted = (datastore.calibration.votes(evidence) * is_usual).sum(-1).mean()
    assert predicted == pytest.approx(reliability + (1 - reliability) / 40, abs=0.06)


def test_with_hidden_states_an_entry_holds_the_targets_probabilities():
    target = tiny.wrap(tiny.model())
    token_ids = torch.randperm(tiny.VOCAB, generator=torch.Generator().manual_seed(0))[:20]
    example = Example(token_ids.tolist(), [False] * 10 + [True] * 10)
    states = target.forward(token_ids[None]).map(lambda each: each[0])
    entry = after(
        build_datastore(as_dataset([example]), target.lm_head, CPU, lambda _: states), token_ids[:14].tolist()
    )
    best = (target.model(token_ids[None]).logits[0, 13, token_ids[10:]] / 0.6).softmax(-1).topk(4)
    assert entry.token_ids[-1].tolist() == token_ids[10:][best.indices].tolist()
    assert entry.probs[-1].tolist() == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "policy"),
    [(None, "chain:4"), (None, "tree:8,depth=4"), ("medusa", "chain:1,suffix=4"), ("kangaroo", "chain:2,suffix=4")],
)
def test_a_stored_response_is_drafted_to_the_datastores_depth(family, policy):
    target = tiny.wrap(tiny.model())
    prompt = tiny.ragged_prompts([9])[0]
    expected = tiny.reference_greedy(target.model, prompt, 21)
    drafter = tiny.feature_drafter(family, target).eval() if family else Suffix(None)
    drafter.datastore = Datastore(CPU)
    drafter.datastore.add_response(prompt, expected)
    (output,) = tiny.engine(target, drafter, policy).generate([Request(prompt, 21)])
    assert output.token_ids == expected
    assert [stats.num_accepted for stats in output.rounds] == [4] * 4


def test_a_loaded_model_remembers_its_responses_and_a_measurement_does_not(models, tmp_path):
    model = draftsmith.load(target=models["target"], drafter="suffix", policy="chain:10", **OPTIONS)
    (first,), (second,) = (model.generate(["hello"]) for _ in range(2))
    assert first.token_ids == second.token_ids
    assert first.rounds > 5 and second.rounds == 1
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "hello"}])
    report = draftsmith.evaluate(
        target=models["target"], drafter="suffix", policy="chain:10", prompts=prompts, out=tmp_path / "out", **OPTIONS
    )
    assert report["overall"]["rounds"] == first.rounds


def test_a_response_that_a_stop_string_ends_is_remembered_too(models):
    def load():
        return draftsmith.load(target=models["target"], drafter="suffix", policy="chain:10", **OPTIONS)

    text = load().generate(["hello"])[0].text
    stop = max((text[start : start + 2] for start in range(len(text) - 4)), key=text.index)
    model = load()
    (first,), (second,) = (model.generate(["hello"], stop=[stop]) for _ in range(2))
    assert first.text == second.text == text[: text.index(stop)]
    assert first.rounds > 2 and second.rounds == 1


def test_a_runs_datastore_has_only_what_it_trained_on_and_is_never_shared_unasked(job, tmp_path, few_timings):
    arguments = job(draft=None, train__heldout_rows=2, corpus__temperature=1.0)
    run = draftsmith.run("eagle3", **arguments)
    drafter = run / "drafter"
    target = tiny.wrap(tiny.model())
    dataset = CorpusDataset(Corpus(run), batch_size=99, heldout_size=2, seed=0)
    stored = load_drafter(str(drafter), target).datastore
    assert all(after(stored, example.token_ids[:-1]).counts[-1] for example in dataset.examples(0))
    assert [after(stored, example.token_ids[:-1]).counts[-1] for example in dataset.heldout()] == [0, 0]
    assert torch.equal(load_drafter(f"suffix:{drafter}", target).datastore.table.keys, stored.table.keys)
    assert "| Suffix |" in (run / "report/report.md").read_text()

    assert "datastore.parquet" not in draftsmith.publish(drafter, repo="a/b", dry_run=True)
    assert "datastore.parquet" in draftsmith.publish(drafter, repo="a/b", dry_run=True, with_datastore=True)
    draftsmith.export_drafter(drafter, format="draftsmith", out=tmp_path / "export")
    assert not list((tmp_path / "export").glob("*.parquet"))

    options = {"target": arguments["target"], "drafter": f"suffix:{run}", "timed_rows": 0, **OPTIONS}
    report = draftsmith.evaluate(prompts=arguments["prompts"], rows=3, out=tmp_path / "seen", **options)
    assert report["prompts_in_corpus"] == 3
    with pytest.raises(DraftsmithError, match="another tokenizer"):
        draftsmith.generate(target=tiny.save(tmp_path / "other", reverse=True), drafter=f"suffix:{run}", prompt="hi")

    whole = (drafter / "datastore.parquet").read_bytes()
    (drafter / "datastore.parquet").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(DraftsmithError, match=r"datastore\.parquet is damaged"):
        load_drafter(str(drafter), target)
    (drafter / "datastore.parquet").unlink()
    draftsmith.train_drafter("eagle3", **arguments)
    assert (drafter / "datastore.parquet").read_bytes() == whole
