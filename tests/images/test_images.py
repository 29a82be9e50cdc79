"""Prompts with images, on tiny random models. The oracle is transformers' own processor and `generate`."""

import copy
import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from helpers import tiny, vision
from helpers.vision import asking, data_uri, picture
from safetensors.torch import load_file
from transformers.image_utils import load_image

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.config.recipe import TemplateSettings
from draftsmith.corpus.hidden_states import LiveSource
from draftsmith.corpus.reader import Corpus
from draftsmith.engine.request import Request
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import prompt_as_conversation
from draftsmith.train.dataset import CorpusDataset

CPU = {"device": "cpu", "dtype": "float32"}
FIRST, SECOND, TALL = data_uri(picture(0)), data_uri(picture(1)), data_uri(picture(2, (16, 40)))
PROMPTS = [
    asking(FIRST),
    asking(SECOND),
    asking(text="Say this again: abc abc abc"),
    [*asking(TALL), {"role": "assistant", "content": [{"type": "text", "text": "Dots."}]}, *asking(FIRST, SECOND)],
    asking(text="Say this again: x"),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    saved = {}

    def get(name):
        if name not in saved:
            folder = tmp_path_factory.mktemp("vision")
            saved[name] = (str(folder), *vision.save(name, folder))
        return saved[name]

    return get


def processed(processor, messages, **options):
    parts = [part for message in messages for part in message["content"]]
    images = [load_image(part["image_url"]["url"]) for part in parts if "image_url" in part]
    text = processor.apply_chat_template(copy.deepcopy(messages), add_generation_prompt=True)
    inputs = processor(images=images or None, text=text, add_special_tokens=False, return_tensors="pt", **options)
    return inputs.to(torch.float32)


def stock_response(model, processor, messages, count, **options):
    inputs = processed(processor, messages, **options)
    return model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()


def requests_for(spec, prompts, count):
    chat = ChatTokenizer(spec, TemplateSettings())
    conversations = [prompt_as_conversation(prompt, "a prompt", with_images=True) for prompt in prompts]
    return [Request.of(chat.encode(one, one.messages), count, seed=0) for one in conversations]


@pytest.mark.parametrize("name", vision.MODELS)
def test_greedy_responses_are_transformers(checkpoint, name):
    folder, model, processor = checkpoint(name)
    expected = [stock_response(model, processor, prompt, 16) for prompt in PROMPTS]
    assert expected[0] != expected[1]
    loaded = draftsmith.load(folder, "recycling", max_new_tokens=16, batch_size=2, **CPU)
    for policy in ("chain:3", "tree:5"):
        generations = loaded.generate(PROMPTS, policy=policy)
        assert [generation.token_ids for generation in generations] == expected
    assert sum(generation.rounds for generation in generations) < sum(map(len, expected)) - len(expected)


@pytest.mark.parametrize("name", vision.MODELS)
def test_training_and_decoding_see_transformers_hidden_states(checkpoint, name, monkeypatch):
    """Logits near a tie could hide a wrong mask or position from a comparison of tokens."""
    monkeypatch.setattr("draftsmith.engine.model_runner.MAX_PREFILL_TOKENS", 8)
    folder, model, processor = checkpoint(name)
    spec = ModelSpec(folder, tiny.hardware())
    target = LanguageModel.load(spec)
    assert bool(target.backend.slow_reason) == (name == "llama4")
    prompts = [PROMPTS[3], PROMPTS[2], PROMPTS[1]]
    requests = requests_for(spec, prompts, 1)
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(one.prompt) for one in requests], batch_first=True)
    trained_on = target.forward(padded, (), [request.images for request in requests]).last
    engine = tiny.engine(target)
    decoded = []
    forward = target.backend.forward
    monkeypatch.setattr(target.backend, "forward", lambda *a, **k: decoded.append(forward(*a, **k)) or decoded[-1])
    for index, (prompt, request) in enumerate(zip(prompts, requests, strict=True)):
        expected = model(**processed(processor, prompt)).logits[0]
        decoded.clear()
        engine.generate([request])
        assert len(decoded) > 1
        for states in (trained_on[index, : len(expected)], torch.cat([chunk.last[0] for chunk in decoded])):
            torch.testing.assert_close(target.logits(states), expected, atol=1e-3, rtol=1e-4)


def test_an_image_token_in_a_response_stands_for_no_image(checkpoint):
    folder, model, processor = checkpoint("qwen3-vl")
    spec = ModelSpec(folder, tiny.hardware())
    target = LanguageModel.load(spec)
    (request,) = requests_for(spec, [asking(FIRST)], 1)
    token_ids = [*request.prompt, vision.IMAGE, 70]
    expected = model(**processed(processor, asking(FIRST))).logits[0, -1]
    trained_on = target.logits(target.forward(torch.tensor([token_ids]), (), [request.images]).last[0, -3])
    for logits in (trained_on, target.reference_logits(token_ids, 3, request.images)[0]):
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


def test_a_template_that_lies_with_the_processor_serves_text_too(checkpoint, tmp_path):
    folder, model, processor = checkpoint("mistral3")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": processor.chat_template}))
    (generation,) = draftsmith.generate(tmp_path, prompt="Hi", max_new_tokens=12, **CPU)
    assert generation.token_ids == stock_response(model, processor, asking(text="Hi"), 12)


@pytest.fixture
def image_job(job, checkpoint, tmp_path):
    """Twelve prompts differ only in their image, and so do the evaluation prompts. Two have no image."""
    (tmp_path / "data/pictures").mkdir(parents=True)
    for seed in range(9):
        picture(seed).save(tmp_path / f"data/pictures/{seed}.png")
    urls = [*(f"pictures/{seed}.png" for seed in range(9)), *(data_uri(picture(seed)) for seed in range(8, 14))]
    rows = [{"messages": asking(url)} for url in urls] + [{"prompt": "q"}, {"prompt": "qq"}]
    files = {
        "prompts": tiny.write_rows(tmp_path / "data/prompts.jsonl", rows),
        "eval_prompts": tiny.write_rows(tmp_path / "data/eval.jsonl", rows[13:15]),
    }
    return lambda name, **changes: job(**files | {"target": checkpoint(name)[0], "draft": None} | changes)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("qwen3.5", "eagle3"),
        ("qwen3-vl", "kangaroo"),
        ("gemma3", "medusa2"),
        ("mistral3", "dflash"),
        ("smolvlm", "distillspec"),
        ("smolvlm", "online"),
    ],
)
def test_a_whole_run(image_job, models, few_timings, name, recipe):
    keys = {"eval__batch_sizes": [1]} if recipe == "eagle3" else {}
    if name == "smolvlm":
        keys = {"draft": models["draft"]} | ({"train__on_policy": 0.5} if recipe == "distillspec" else {})
    run = draftsmith.run(recipe, **image_job(name, **keys))
    report = json.loads((run / "report/report.json").read_text())
    assert report["lossless"]["identical"] == report["lossless"]["checked"] == 2
    assert not any(stage["skipped_steps"] for stage in report["training"].values())


def test_a_corpus_refers_to_its_images_and_trains_on_their_hidden_states(image_job, checkpoint, tmp_path):
    folder, model, processor = checkpoint("qwen3-vl")
    run = draftsmith.train_drafter("eagle3", **image_job("qwen3-vl", corpus__temperature=0, corpus__keep_states_gb=1))
    corpus = Corpus(run)
    counts = corpus.manifest.counts
    assert (counts["duplicates"], counts["evaluation_prompts"], counts["rows"], counts["images"]) == (1, 2, 14, 12)
    assert corpus.manifest.format_version == 2
    stored = [row["files"][0] for row in pq.read_table(run / "corpus/shard-00000.parquet")["images"].to_pylist() if row]
    in_files = {file["path"] for file in stored if not file["path"].startswith("images/")}
    assert in_files == set(map(str, (tmp_path / "data/pictures").iterdir()))
    assert len(list((run / "corpus/images").iterdir())) == 3

    spec = ModelSpec(folder, tiny.hardware())
    live = LiveSource(LanguageModel.load(spec), ())
    (cached,) = (run / "corpus/states-v1").glob("*/*.last.safetensors")
    states = load_file(cached)["states"]
    for example in CorpusDataset(corpus, batch_size=14, heldout_size=0, seed=0).examples(0):
        length, offset = len(example.token_ids) - 1, example.location.offset
        computed = live.read_one(example).last[:length]
        torch.testing.assert_close(states[offset : offset + length].float(), computed, atol=1e-2, rtol=1e-2)
        if example.images:
            response = example.token_ids[example.loss_mask.index(True) :]
            assert response == stock_response(model, processor, asking(example.images.files[0].location), 12)
    with pytest.raises(DraftsmithError, match="refers to images on this machine"):
        draftsmith.publish(run / "corpus", repo="owner/name", as_dataset=True, dry_run=True)


def test_a_changed_or_missing_image_is_never_used(image_job, tmp_path):
    job = image_job("smolvlm")
    corpus = draftsmith.build_corpus("eagle3", **job)
    picture(99).save(tmp_path / "data/pictures/3.png")
    with pytest.raises(DraftsmithError, match=r"holds work of another run \(corpus.prompts"):
        draftsmith.run("eagle3", dry_run=True, **job)
    with pytest.raises(DraftsmithError, match=r"3.png has changed"):
        draftsmith.train_drafter("eagle3", **image_job("smolvlm", corpus=corpus, out=tmp_path / "other"))
    (tmp_path / "data/pictures/3.png").unlink()
    with pytest.raises(DraftsmithError, match=r"prompts.jsonl:4: An image is missing"):
        draftsmith.run("eagle3", dry_run=True, **job)


def test_a_run_that_began_when_images_were_ignored_goes_on(image_job, monkeypatch):
    job = image_job("gemma3")
    with monkeypatch.context() as patch:
        patch.setattr(ModelSpec, "takes_images", False)
        draftsmith.build_corpus("eagle3", **job)
    shutil.rmtree(job["out"] / "selected-prompts")
    for _ in range(2):
        assert Corpus(draftsmith.train_drafter("eagle3", **job)).manifest.format_version == 1


def test_the_processor_takes_the_recipes_keywords_and_the_drafter_keeps_them(image_job, checkpoint):
    _, model, processor = checkpoint("qwen2.5-vl")
    options = {"size": {"shortest_edge": 64, "longest_edge": 64}}
    job = image_job("qwen2.5-vl", template__mm_processor_kwargs=options)
    loaded = draftsmith.load(drafter=draftsmith.train_drafter("medusa", **job) / "drafter", **CPU)
    expected = stock_response(model, processor, asking(TALL), 16, **options)
    assert loaded.generate([asking(TALL)], max_new_tokens=16)[0].token_ids == expected
    assert expected != stock_response(model, processor, asking(TALL), 16)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (asking(FIRST, text="What is <image>?"), r"1 image\(s\), but 2 of the placeholder <image>"),
        (asking(data_uri(picture(0, (1, 300)))), "processor refuses an image .*aspect ratio"),
        (asking(*[TALL] * 50), "must hold the response too"),
    ],
)
def test_a_dry_run_names_the_row_that_the_processor_cannot_take(image_job, tmp_path, monkeypatch, prompt, message):
    prompts = tiny.write_rows(tmp_path / "bad.jsonl", [{"prompt": "q"}, {"messages": prompt}])
    job = image_job("qwen3-vl", prompts=prompts)
    tiny.forbid_loading(monkeypatch)
    with pytest.raises(DraftsmithError, match=f"bad.jsonl:2: .*{message}"):
        draftsmith.run("eagle3", dry_run=True, **job)
