"""`draftsmith.load`: a model that stays in memory, for lists of prompts and for streams."""

import pytest
from helpers import tiny
from transformers import AutoModelForCausalLM

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.engine.model_runner import ModelRunner

OPTIONS = {"device": "cpu", "dtype": "float32", "max_new_tokens": 24}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
]


@pytest.fixture(scope="module")
def model(models):
    """The target drafts for itself, so every round accepts several tokens."""
    return draftsmith.load(models["target"], models["target"], policy="chain:5", **OPTIONS)


@pytest.fixture(scope="module")
def whole(model):
    (generation,) = model.generate(["hi"])
    assert len(generation.text) > 20
    return generation


def test_strings_and_chats_get_transformers_responses_and_no_weights_load_again(model, models, monkeypatch):
    stock = AutoModelForCausalLM.from_pretrained(models["target"])
    looks_like_json = '[{"role": "user"}]'
    chats = [[{"role": "user", "content": "hi"}], CHAT, [{"role": "user", "content": looks_like_json}]]
    prompts = [tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True).input_ids for chat in chats]
    tiny.forbid_loading(monkeypatch)
    for options, count in (({}, 24), ({"batch_size": 2, "max_new_tokens": 7, "policy": "tree:4"}, 7)):
        generations = model.generate(["hi", CHAT, looks_like_json], **options)
        assert [generation.token_ids for generation in generations] == [
            tiny.reference_greedy(stock, p, count, tiny.END) for p in prompts
        ]
    assert model.generate([]) == []


def test_it_samples_as_generate_does(model, models):
    options = {"temperature": 1.0, "seed": 3}
    once = draftsmith.generate(models["target"], models["target"], prompt="hi", policy="chain:5", **OPTIONS | options)
    assert model.generate(["hi"], **options) == once != model.generate(["hi"], temperature=1.0)


def test_calls_with_the_same_settings_share_one_kv_cache(model, whole, monkeypatch):
    model.generate(["hi"])
    monkeypatch.setattr(ModelRunner, "__init__", lambda *args: pytest.fail("a new KV cache was made"))
    assert model.generate(["hi"], max_new_tokens=5, stop="zzz", seed=1)[0].text == whole.text[:5]
    assert "".join(model.stream("hi")) == whole.text


@pytest.mark.parametrize("start", range(12))
def test_a_stop_string_ends_the_response_wherever_it_lies_in_a_round(model, whole, start):
    stop = whole.text[start : start + 3]
    expected = whole.text.partition(stop)[0]
    stopped, other = model.generate(["hi", "another"], stop=["never said", stop], batch_size=2)
    assert (stopped.text, stopped.finish) == (expected, "stop")
    assert tiny.tokenizer().decode(stopped.token_ids, skip_special_tokens=True) == expected + stop
    assert other == model.generate(["another"], stop=stop)[0]
    assert "".join(model.stream("hi", stop=stop)) == expected


def test_text_that_only_begins_like_a_stop_string_is_streamed_in_the_end(model, whole):
    pieces = list(model.stream("hi", stop=[whole.text[:9] + "\0", whole.text[-2:] + "\0"]))
    assert "".join(pieces) == whole.text and len(pieces[0]) > 9 and len(pieces) > 1


def test_an_open_stream_and_other_calls_do_not_disturb_each_other(model, whole):
    first = model.stream("hi")
    abandoned = model.stream("something else")
    pieces = [next(first)]
    next(abandoned)
    assert model.generate(["hi"]) == [whole]
    del abandoned
    assert "".join([*pieces, *first]) == whole.text == model.generate(["hi"])[0].text


def test_any_iterable_of_prompts_will_do(model, whole):
    assert model.generate(prompt for prompt in ["hi", "hi"]) == [whole, whole]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("hi", {}, r"pass \[prompt\]"),
        (CHAT, {}, r"pass \[prompt\]"),
        (None, {}, r"pass \[prompt\]"),
        ([CHAT[:3]], {}, "ends with an answer"),
        (["hi", None], {}, r"prompts\[1\] is None"),
        ([[{"role": "robot", "content": "a"}]], {}, r"prompts\[0\]: A role is unknown"),
        ([CHAT[:1]], {}, "no message from the user"),
        (["x" * 600], {}, "context of 512"),
        (["hi"], {"stop": ""}, "stop"),
        (["hi"], {"max_tokens": 5}, "Did you mean max_new_tokens"),
        (["hi"], {"policy": "ladder:3"}, "Cannot read the policy"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_model_usable(model, whole, prompts, options, message):
    with pytest.raises(DraftsmithError, match=message):
        model.generate(prompts, **options)
    assert model.generate(["hi"]) == [whole]


def test_without_a_drafter_it_decodes_autoregressively_and_takes_no_policy(models, whole):
    plain = draftsmith.load(models["target"], stop=whole.text[10:13], **OPTIONS)
    (generation,) = plain.generate(["hi"], stop=None)
    assert generation.token_ids == whole.token_ids and generation.rounds == len(generation.token_ids) - 1 > whole.rounds
    assert plain.generate(["hi"])[0].finish == "stop"
    with pytest.raises(DraftsmithError, match="with a drafter"):
        plain.generate(["hi"], policy="chain:2")
