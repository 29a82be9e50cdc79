"""A corpus through a real llama-server."""

import json

import pytest
import torch
from helpers import llama_cpp, tiny

import draftsmith
from draftsmith.config.recipe import SamplingParams, ServerSettings, TemplateSettings
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.server import ServerConnection
from draftsmith.engine.request import Request
from draftsmith.export.gguf import write_gguf
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.model_spec import ModelSpec

pytestmark = llama_cpp.needs_llama_server
KEY = "a-key-of-the-test"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model = tiny.model()
    tokenizer = llama_cpp.tokenizer()
    model.lm_head.weight.data[tiny.END] *= 2  # Some responses then end by themselves.
    model.half().float().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_gguf(model, tokenizer, folder / "target.gguf")
    with llama_cpp.serving(
        ["llama-server", "-m", folder / "target.gguf", "--api-key", KEY, "-ctk", "f32", "-ctv", "f32"]
    ) as address:
        yield str(folder), address


def test_its_greedy_corpus_is_our_own_token_for_token(served, job, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTSMITH_SERVER_KEY", KEY)
    target, address = served
    prompts = tiny.write_rows(tmp_path / "turns.jsonl", [{"turns": [f"q{n}", "and?"][: 1 + n % 2]} for n in range(16)])
    shared = {"target": target, "prompts": prompts, "corpus__temperature": 0}
    server = {"url": address, "concurrency": 3}
    theirs = Corpus(draftsmith.build_corpus("medusa", **job(corpus__server=server, **shared)))
    ours = Corpus(draftsmith.build_corpus("medusa", **job(out=tmp_path / "ours", **shared)))
    examples = theirs.shard(0).to_pylist()
    expected = ours.shard(0).to_pylist()
    # It computes in half precision, which can flip a near tie of a random model.
    assert sum(example in expected for example in examples) >= 0.8 * len(expected)
    assert 0 < theirs.manifest.counts["truncated_replies"] < 24
    manifest = json.loads((theirs.folder / "manifest.json").read_text())
    assert manifest["server"] == {"model": "target.gguf", "prompts": "token ids", "replies": "token ids"}


def test_another_tokenizer_and_a_missing_key_are_refused(served, job, monkeypatch):
    with pytest.raises(draftsmith.DraftsmithError, match="DRAFTSMITH_SERVER_KEY"):
        draftsmith.build_corpus("medusa", **job(target=served[0], corpus__server={"url": served[1]}))
    monkeypatch.setenv("DRAFTSMITH_SERVER_KEY", KEY)
    with pytest.raises(draftsmith.DraftsmithError, match="whose tokenizer is not the target's"):
        draftsmith.build_corpus("medusa", **job(corpus__server={"url": served[1]}))


def test_it_applies_the_temperature_before_top_p_and_states_its_context(served, monkeypatch):
    """At this temperature every token is as likely, so top-p keeps half of them. Applied first, it would keep few."""
    monkeypatch.setenv("DRAFTSMITH_SERVER_KEY", KEY)
    spec = ModelSpec(served[0], tiny.hardware())
    connection = ServerConnection(ServerSettings(url=served[1]), ChatTokenizer(spec, TemplateSettings()))
    assert connection._stated_max_model_len() == 512
    sampling = SamplingParams(temperature=1000, top_p=0.5)
    drawn = {connection.generate(0, Request([40, 41], 1, seed), sampling).token_ids[0] for seed in range(300)}
    probs = tiny.model()(torch.tensor([[40, 41]])).logits[0, -1].softmax(-1).sort(descending=True).values
    assert int((probs.cumsum(0) < 0.5).sum()) < 30 < len(drawn) <= 51
