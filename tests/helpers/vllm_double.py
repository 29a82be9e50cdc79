"""A test double of `vllm serve` with hidden-state extraction. It runs a transformers model, one request at a time.

It follows vLLM 0.36's ExampleHiddenStatesConnector and completions route: the file's name, its lock from before the
reply, the reply before the file, and a file for an aborted request too. As a script it takes the printed command:

    python vllm_double.py serve MODEL --port 8000 --speculative-config ... --kv-transfer-config ... [--latency 0.1]
"""

import argparse
import fcntl
import json
import os
import select
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def parse(words):
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--host")  # It always listens on loopback.
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--tensor-parallel-size")
    parser.add_argument("--speculative-config", type=json.loads)
    parser.add_argument("--kv-transfer-config", type=json.loads)
    parser.add_argument("--latency", type=float, default=0.0, help="Seconds that each request takes, at the least.")
    parser.add_argument("--remember", action="store_true", help="Serve a repeated request without running the model.")
    return parser.parse_args(words)


class Double(ThreadingHTTPServer):
    """`faults` gets the number of each request for a completion, and may return the name of what goes wrong with it."""

    request_queue_size = 256

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = os.environ.get("VLLM_API_KEY")
        self.lock = threading.Lock()
        self.model_lock = threading.Lock()
        self.asked = []
        self.faults = lambda number: None
        self.returned_path = str
        self.remembered = {}

    def start(self, words):
        self.flags = flags = parse(words)
        self.model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=flags.dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(flags.model)
        self.names = flags.served_model_name or [flags.model]
        self.max_model_len = flags.max_model_len or self.model.config.max_position_embeddings
        self.folder = None
        if flags.kv_transfer_config:
            self.folder = Path(flags.kv_transfer_config["kv_connector_extra_config"]["shared_storage_path"])
            hf_config = flags.speculative_config["draft_model_config"]["hf_config"]
            self.layer_ids = sorted(set(hf_config["eagle_aux_hidden_state_layer_ids"]))

    @torch.no_grad()
    def run(self, body):
        """Return the response, and the residual stream that enters each of the layers, or else the final norm."""
        key = json.dumps([body[name] for name in ("prompt", "max_tokens", "temperature", "seed")])
        if key in self.remembered:
            return self.remembered[key]
        decoder = self.model.get_decoder()
        readers = [[*decoder.layers, decoder.norm][layer_id] for layer_id in self.layer_ids] if self.folder else []
        generator = torch.Generator().manual_seed(body["seed"])
        response, captured, cache = [], [], None
        with self.model_lock:
            hooks = [
                each.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0][0])) for each in readers
            ]
            while len(response) < body["max_tokens"] and not {*response[-1:]} & {*body.get("stop_token_ids", ())}:
                inputs = torch.tensor([response[-1:] or body["prompt"]])
                output = self.model(inputs, cache=cache, use_cache=True, logits_to_keep=1)
                cache, logits = output.cache, output.logits[0, -1].float()
                probs = (logits / max(body["temperature"], 1e-6)).softmax(-1)
                response.append(
                    int(probs.multinomial(1, generator=generator) if body["temperature"] else logits.argmax())
                )
            for hook in hooks:
                hook.remove()
        by_layer = [torch.cat(captured[index :: len(readers)]) for index in range(len(readers))]
        result = response, torch.stack(by_layer, 1) if by_layer else None
        if self.flags.remember:
            self.remembered[key] = result
        return result


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = [{"id": name, "max_model_len": self.server.max_model_len} for name in self.server.names]
        self.answer(200, {"data": models})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.answer(401, {"error": "Unauthorized"})
        if self.path == "/tokenize":
            return self.answer(200, {"tokens": server.tokenizer.encode(body["prompt"], add_special_tokens=False)})
        if len(body["prompt"]) + body["max_tokens"] > server.max_model_len:
            return self.answer(400, {"error": {"message": "This model's maximum context length is exceeded."}})
        with server.lock:
            server.asked.append(body)
            fault = server.faults(len(server.asked))
        if server.folder:
            return self.complete_with_file(body, fault)
        return self.reply(body, server.run(body)[0], None)

    def complete_with_file(self, body, fault):
        server = self.server
        started = time.monotonic()
        path = server.folder / f"cmpl-{body.get('request_id', uuid.uuid4().hex)}-0-{uuid.uuid4().hex[:8]}.safetensors"
        server.folder.mkdir(exist_ok=True)
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            response, states = server.run(body)
            time.sleep(max(0, started + server.flags.latency - time.monotonic()))
            if fault == "stalled":  # until the client goes away
                select.select([self.connection], [], [], 60)
            elif fault != "cut":
                self.reply(body, response, {"hidden_states_path": server.returned_path(path)})
            includes_output = body.get("kv_transfer_params", {}).get("include_output_tokens")
            token_ids = torch.tensor(body["prompt"] + (response[:-1] if includes_output else []))
            self.write_file(path, token_ids, states[: len(token_ids)].clone(), fault)

    def write_file(self, path, token_ids, states, fault):
        if fault == "late":
            time.sleep(0.3)
        elif fault == "short":
            states = states[:-1]
        elif fault == "not finite":
            states[len(states) // 2, 0, 1] = torch.nan
        elif fault == "other tokens":
            token_ids = token_ids + 1
        if fault != "missing":
            save_file({"hidden_states": states, "token_ids": token_ids}, path)
        if fault == "truncated":
            os.truncate(path, path.stat().st_size - 8)

    def reply(self, body, response, kv_transfer_params):
        reason = "stop" if response[-1] in body.get("stop_token_ids", ()) else "length"
        choice = {"text": self.server.tokenizer.decode(response), "finish_reason": reason}
        choice["token_ids"] = response if body.get("return_token_ids") else None
        self.answer(200, {"choices": [choice], "kv_transfer_params": kv_transfer_params})

    def answer(self, status, content):
        encoded = json.dumps(content).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(encoded)))
            self.end_headers()
            self.wfile.write(encoded)

    def log_message(self, *_):
        pass


@contextmanager
def listening():
    with Double() as double:
        threading.Thread(target=double.serve_forever, args=[0.01], daemon=True).start()
        yield double
        double.shutdown()


if __name__ == "__main__":
    import sys

    with Double(parse(sys.argv[1:]).port) as double:
        double.start(sys.argv[1:])  # Connections wait in the meantime.
        double.serve_forever()
