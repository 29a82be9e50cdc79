"""A real llama-server on loopback, and a tiny tokenizer of a kind that it reads."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from helpers import tiny

needs_llama_server = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama-server is not on PATH, and make installs it only with micromamba"
)


def tokenizer():
    """Return a byte-level BPE of `tiny`'s size. It has only ASCII, since the server fails on invalid UTF-8."""
    space, newline = "\u0120\u010a"
    tokens = ["<|bos|>", "<|start|>", "<|end|>", "ab", space, *map(chr, range(33, 127)), newline]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = {"bos_token": "<|bos|>", "eos_token": "<|end|>", "extra_special_tokens": ["<|start|>"]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.CHATML, **special)


def call(address, route, **body):
    request = Request(address + route, json.dumps(body).encode() if body else None)
    with build_opener(ProxyHandler({})).open(request, timeout=600) as response:
        return json.load(response)


@contextmanager
def serving(command):
    """Run a llama-server command on one thread and a free port, and yield its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--offline --host 127.0.0.1 --port {port} -t 1 -td 1 -c 512".split()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*map(str, command), *flags], stdout=log, stderr=log) as server,
    ):
        try:
            address = f"http://127.0.0.1:{port}"
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    call(address, "/health")
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"llama-server did not start:\n{log.read()[-3000:]}")
            yield address
        finally:
            server.kill()
