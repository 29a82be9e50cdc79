"""A server generates the corpus. It is a test double on loopback, which fails in each way that servers do."""

import json
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import tiny

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.corpus.reader import Corpus

TOKENIZER = tiny.tokenizer()
KEY = "sk-very-secret"


def ids_of(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def response_to(prompt):
    """Return the user's words backwards, after a token that text cannot carry."""
    return [tiny.BOS, *ids_of(TOKENIZER.decode(prompt).rpartition("user\n")[2].partition("<|end|>")[0][::-1])]


class ServerDouble(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/props":
            return self.answer(200, self.server.properties)
        return self.answer(200, {"data": [{"id": "served", **self.server.model_facts}]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize" and server.speaks_ids:
            return self.answer(200, {"tokens": ids_of(body["prompt"])})
        if self.path != "/v1/completions":
            return self.answer(404, {})
        if not server.speaks_ids and (isinstance(body["prompt"], list) or "top_k" in body):
            return self.answer(400, {"error": {"message": "unknown"}})
        prompt = body["prompt"] if server.speaks_ids else ids_of(body["prompt"])
        is_probe = "Do we agree?" in TOKENIZER.decode(prompt)
        if not is_probe and len(prompt) + body["max_tokens"] > server.context:
            server.num_too_long += 1
            return self.answer(400, {"error": {"message": "This model's maximum context length is exceeded."}})
        if body["max_tokens"] > 1:  # not a probe
            with server.lock:
                server.asked.append((time.monotonic(), body, self.headers["Authorization"]))
                fault = server.faults(len(server.asked))
                server.busy += 1
                server.most_busy = max(server.most_busy, server.busy)
            time.sleep(0.02)
            with server.lock:
                server.busy -= 1
            if fault:
                return self.fail(fault)
        response = response_to(prompt)[: body["max_tokens"]]
        choice = {"text": TOKENIZER.decode(response, skip_special_tokens=True), "finish_reason": "stop"}
        choice |= {"token_ids": response} if server.speaks_ids else {}
        return self.answer(200, {"choices": [choice], "usage": {"prompt_tokens": len(prompt) + server.miscount}})

    def fail(self, fault):
        if fault == "stall":
            time.sleep(3)
        elif isinstance(fault, dict):
            self.answer(200, {"choices": [{"text": "", "token_ids": [70, 71]} | fault]})
        elif fault == "cut":
            self.wfile.write(b'HTTP/1.0 200 OK\r\nContent-Length: 999\r\n\r\n{"choices": [')
        else:
            said = {"error": {"message": f"no luck for {self.headers['Authorization']}"}}
            self.answer(fault, said, {"Retry-After": "1.5"} if fault == 429 else {})

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("DRAFTSMITH_SERVER_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), ServerDouble) as double:
        state = {"asked": [], "busy": 0, "most_busy": 0, "miscount": 0, "speaks_ids": True, "lock": threading.Lock()}
        state |= {"context": 10**6, "num_too_long": 0, "model_facts": {}, "properties": {}}
        vars(double).update(state, faults=lambda number: None, url=f"http://127.0.0.1:{double.server_port}")
        threading.Thread(target=double.serve_forever, args=[0.01], daemon=True).start()
        yield double
        double.shutdown()


@pytest.fixture
def build(server, job):
    def built(arguments=None, **settings):
        options = {"corpus__server": {"url": server.url, "concurrency": 3} | settings, "corpus__shard_rows": 8}
        options |= arguments or {}
        return Corpus(draftsmith.build_corpus("medusa", **job(**options)))

    return built


def assert_every_prompt_has_its_own_response(corpus, skipped=0):
    rows = [row for index in range(3) for row in corpus.shard(index).to_pylist()]
    assert len({row["prompt_key"] for row in rows}) == len(rows) == 20
    for row in rows:
        first = row["reply_mask"].index(True)
        assert row["token_ids"][first:] == [*response_to(row["token_ids"][:first])[skipped:], tiny.END]


def test_nothing_is_lost_to_429_500_a_stall_or_a_cut_and_retry_after_is_honoured(server, build):
    server.faults = {2: 429, 10: 500, 12: "stall", 21: "cut"}.get
    corpus = build(timeout=2)
    assert_every_prompt_has_its_own_response(corpus)
    assert len(server.asked) >= 24 and server.most_busy == 3
    refused, again, *_ = (when for when, body, _ in server.asked if body == server.asked[1][1])
    assert again - refused >= 1.5  # its own back-off would wait half a second at most
    assert corpus.manifest.server == {"model": "served", "prompts": "token ids", "replies": "token ids"}
    assert {
        key: server.asked[0][1][key]
        for key in ("temperature", "top_k", "min_p", "stop_token_ids", "skip_special_tokens")
    } == {
        "skip_special_tokens": False,
        "temperature": 0.6,
        "top_k": -1,
        "min_p": 0,
        "stop_token_ids": [tiny.END],
    }


def test_a_server_that_stays_down_is_named_and_the_rerun_asks_only_for_the_rest(server, build, tmp_path, caplog):
    caplog.set_level("INFO")
    server.faults = lambda number: 500 if number > 8 else None
    with pytest.raises(
        DraftsmithError, match=f"{server.url}/v1 answered.*500.*no luck for Bearer \\.\\.\\."
    ) as failure:
        build(retries=1, concurrency=1)
    assert KEY not in "".join(traceback.format_exception(failure.value))
    time.sleep(1)  # for the request that was in flight
    server.faults = lambda number: None
    server.asked = []
    assert_every_prompt_has_its_own_response(build())
    assert len(server.asked) == 12 and server.asked[0][2] == f"Bearer {KEY}"
    written = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert KEY.encode() not in written and KEY not in caplog.text


def test_a_server_that_is_not_there(server, build):
    server.shutdown()
    server.server_close()
    with pytest.raises(DraftsmithError, match="did not answer at all, in 2 tries"):
        build(retries=1)


def test_text_is_tokenized_again_where_the_server_has_no_ids_and_the_manifest_says_so(server, build):
    server.speaks_ids = False
    server.miscount = 5
    with pytest.raises(DraftsmithError, match="tokenizer is not the target's"):
        build()
    server.miscount = 0
    corpus = build()
    assert_every_prompt_has_its_own_response(corpus, skipped=1)
    assert corpus.manifest.server["prompts"] == corpus.manifest.server["replies"] == "re-tokenised text"


def test_another_tokenizer_is_refused_before_any_prompt_is_sent(server, job, tmp_path):
    other = tiny.save(tmp_path / "other", reverse=True)
    with pytest.raises(DraftsmithError, match="tokenizer is not the target's"):
        draftsmith.build_corpus("medusa", **job(target=other, corpus__server={"url": server.url}))
    assert not server.asked


def test_a_key_in_the_address_is_refused_without_being_repeated(server, build):
    with pytest.raises(DraftsmithError, match="DRAFTSMITH_SERVER_KEY") as failure:
        build(url=server.url.replace("//", f"//user:{KEY}@"))
    assert KEY not in str(failure.value)


@pytest.mark.parametrize(
    "stated",
    [{"model_facts": {"max_model_len": 60}}, {"properties": {"default_generation_settings": {"n_ctx": 60}}}, {}],
    ids=["vllm", "llama.cpp", "not stated"],
)
def test_conversations_end_at_the_servers_context(server, build, tmp_path, stated):
    vars(server).update(stated, context=60)
    rows = [{"turns": list("abcde")}, {"prompt": "x" * 50}, {"prompt": "y" * 38}]
    corpus = build({"prompts": tiny.write_rows(tmp_path / "chats.jsonl", rows)})
    assert (corpus.manifest.counts["too_long"], corpus.manifest.counts["ended_early"]) == (1, 1)
    texts = [TOKENIZER.decode(ids) for ids in corpus.shard(0)["token_ids"].to_pylist()]
    assert sorted(text.count("user") for text in texts) == [1, 1, 2] and bool(server.num_too_long) == (not stated)


@pytest.mark.parametrize(
    "choice",
    [
        *({"finish_reason": reason} for reason in ("abort", "error", "none", "word", None)),
        {"finish_reason": "stop", "matched_stop": "NaN happened"},
        {"finish_reason": "length", "token_ids": []},
        {"finish_reason": "length", "token_ids": [tiny.VOCAB]},
    ],
    ids=str,
)
def test_a_response_that_the_server_broke_off_is_asked_for_again(server, build, tmp_path, choice):
    server.faults = {3: choice}.get
    assert_every_prompt_has_its_own_response(build())
    server.faults = lambda number: choice
    with pytest.raises(DraftsmithError, match="gave no whole response in 1 tries"):
        build({"out": tmp_path / "never"}, retries=0)


def test_a_filtered_response_is_dropped_and_a_repetition_is_kept_as_cut_off(server, build):
    server.faults = {1: {"finish_reason": "content_filter"}, 2: {"finish_reason": "repetition"}}.get
    counts = build().manifest.counts
    assert (counts["rows"], counts["filtered"], counts["truncated_replies"]) == (19, 1, 1)
