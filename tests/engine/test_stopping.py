import pytest
import tiny
from scripted import Scripted

from draftsmith.engine import engine
from draftsmith.engine.engine import Request
from draftsmith.errors import DraftsmithError

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def target():
    return tiny.wrap(tiny.model())


@pytest.fixture(scope="module")
def text(target):
    return tiny.stock_greedy(target.model, PROMPT, 30)


@pytest.mark.parametrize("policy", ["chain:4", "tree:10"])
def test_a_stop_token_ends_the_reply_at_every_place_in_a_block(target, text, policy):
    unused = min(set(range(tiny.VOCAB)) - set(text))
    for place, stop in enumerate(text[:12]):
        stops = [unused, stop] if place % 2 else [stop, unused]
        drafter = Scripted(PROMPT + text, tiny.VOCAB)
        (reply,) = tiny.engine(target, drafter, policy, stop_ids=stops).generate([Request(PROMPT, 30)])
        assert (reply.token_ids, reply.finish) == (tiny.stock_greedy(target.model, PROMPT, 30, stops), "stop")


def test_the_length_limit_at_every_place_in_a_block(target, text):
    decoder = tiny.engine(target, Scripted(PROMPT + text, tiny.VOCAB), "chain:4", batch_size=5)
    replies = decoder.generate([Request(PROMPT, limit) for limit in range(1, 13)])
    assert [reply.token_ids for reply in replies] == [text[:limit] for limit in range(1, 13)]
    assert {reply.finish for reply in replies} == {"length"}
    # Drafts past the end count neither as accepted nor as judged.
    assert [counts[:2] for counts in replies[7].rounds] == [(4, 4), (2, 2)]


def test_a_rejected_stop_token_ends_nothing(target, text):
    stop = min(set(range(tiny.VOCAB)) - set(text))
    drafter = Scripted([stop] * 40, tiny.VOCAB)
    (reply,) = tiny.engine(target, drafter, "chain:4", stop_ids=[stop]).generate([Request(PROMPT, 30)])
    assert reply.token_ids == text


@pytest.mark.parametrize("policy", ["chain:5", "tree:12"])
def test_a_reply_stops_at_the_end_of_the_context_in_mid_proposal(policy):
    stock = tiny.model("gpt2", max_position_embeddings=20)  # its table of positions has no row 20
    prompts = tiny.ragged_prompts(range(10, 20))
    decoder = tiny.engine(tiny.wrap(stock), tiny.standalone(stock), policy, batch_size=4)
    replies = decoder.generate([Request(prompt, 50) for prompt in prompts])
    assert [r.token_ids for r in replies] == [tiny.stock_greedy(stock, p, 20 - len(p)) for p in prompts]
    assert {reply.finish for reply in replies} == {"context"}


def test_a_prompt_that_fills_the_context_is_refused(target):
    with pytest.raises(DraftsmithError, match=r"512 tokens; .* takes 1 to 511"):
        tiny.engine(target).generate([Request([1] * 512, 4)])


def test_a_batch_too_large_for_memory_shrinks_and_says_so(target, text, monkeypatch, caplog):
    monkeypatch.setattr(engine, "free_memory", lambda device: 60_000)
    replies = tiny.engine(target, batch_size=8).generate([Request(PROMPT, 30)] * 8)
    assert [reply.token_ids for reply in replies] == [text] * 8
    assert "Memory holds 4 rows" in caplog.text


def test_a_tree_too_large_for_memory_is_refused(target, monkeypatch):
    monkeypatch.setattr(engine, "free_memory", lambda device: 1_000_000)
    with pytest.raises(DraftsmithError, match=r"proposals of 1000 needs .* smaller policy"):
        tiny.engine(target, tiny.standalone(target.model), "tree:1000").generate([Request(PROMPT, 4)])


def test_a_finished_row_gives_its_place_to_a_waiting_one(target):
    requests = [Request(PROMPT, 20), Request(PROMPT, 2), Request(PROMPT, 2), Request(PROMPT, 2)]
    finished = [reply.index for reply in tiny.engine(target, batch_size=2).stream(requests) if reply.finish]
    assert finished == [1, 2, 3, 0]


def test_requests_join_and_leave_a_running_batch(target):
    prompts = [[*PROMPT * 3, last] for last in (5, 6, 7, 8)]
    prompts.append([9, *PROMPT * 2])  # this one shares no prefix with those that are running
    expected = [tiny.stock_greedy(target.model, prompt, 12) for prompt in prompts]
    engine = tiny.engine(target, tiny.standalone(tiny.noisy_copy(target.model)), "tree:4", batch_size=2)
    first = engine.add_request(Request(prompts[0], 12))
    assert engine.step() == [first]
    second, unwanted, fourth, fifth = (engine.add_request(Request(prompt, 12)) for prompt in prompts[1:])
    assert engine.step() == [second] and engine.step() == [first, second]
    engine.abort(first)
    engine.abort(unwanted)
    kept = list(first.token_ids)
    assert engine.step() == [fourth]
    while engine.has_unfinished_requests:
        engine.step()
    assert (first.finish, first.token_ids) == ("abort", expected[0][: len(kept)])
    assert (unwanted.finish, unwanted.token_ids) == ("abort", [])
    assert [reply.token_ids for reply in (second, fourth, fifth)] == [expected[1], expected[3], expected[4]]
    assert engine.step() == []


def test_a_request_that_needs_a_longer_cache_waits_for_the_running_ones(target, text):
    engine = tiny.engine(target, batch_size=2)
    short = engine.add_request(Request(PROMPT, 3))
    engine.step()
    long = engine.add_request(Request(PROMPT, 30))
    assert [engine.step() for _ in range(3)] == [[short], [short], [long]]
    while engine.has_unfinished_requests:
        engine.step()
    assert (short.token_ids, long.token_ids) == (text[:3], text)


def test_added_requests_get_every_slot_whatever_ran_or_was_aborted_before(target):
    engine = tiny.engine(target, batch_size=2)
    engine.generate([Request(PROMPT, 30)])
    first = engine.add_request(Request(PROMPT, 30))
    engine.step()
    engine.abort(engine.add_request(Request(PROMPT, 400)))
    second = engine.add_request(Request(PROMPT, 30))
    assert [engine.step(), engine.step()] == [[second], [first, second]]


def test_an_abandoned_stream_leaves_the_engine_usable(target, text):
    decoder = tiny.engine(target, batch_size=2)
    next(decoder.stream([Request(PROMPT * 2, 30)] * 2))
    assert decoder.generate([Request(PROMPT, 30)])[0].token_ids == text
