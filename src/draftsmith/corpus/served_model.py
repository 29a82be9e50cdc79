"""A target whose decoder layers run on a vLLM server. This process holds its embeddings, final norm and LM head."""

import copy
import json
import logging
import re
import shlex
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import urlsplit

import torch
from torch import Tensor

from draftsmith.config.recipe import SamplingParams, ServerSettings
from draftsmith.engine.engine import Engine
from draftsmith.engine.request import GroupClient
from draftsmith.engine.speculative_config import autoregressive_config
from draftsmith.errors import DraftsmithError
from draftsmith.models.decode_backend import DecodeBackend, DecodeCache
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.introspection import find_final_norm
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.vision import PromptImages

if TYPE_CHECKING:  # The OpenAI client is slow to import.
    from draftsmith.corpus.hidden_state_server import HiddenStateConnection

logger = logging.getLogger(__name__)

# Nothing that vLLM sends says which layers it extracts, so our command states them in the served model's name.
_NAME_PREFIX = "hidden-states-"
_PROBE_TEXT = "The quick brown fox jumps over"
_PROBE_TOKENS = 8
_MAX_LOGIT_GAP = 0.5  # well above the rounding of bfloat16 logits


def server_layer_ids(target: ModelSpec, aux_layer_ids: Collection[int]) -> list[int]:
    """vLLM's ID n is the input of layer n. The ID after the last layer is its output, before the final norm."""
    return sorted({*aux_layer_ids, target.num_layers})


def server_command(target: ModelSpec, settings: ServerSettings, aux_layer_ids: Collection[int]) -> str:
    assert settings.shared_storage_path
    layer_ids = server_layer_ids(target, aux_layer_ids)
    speculative_config = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}},
    }
    kv_transfer_config = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(Path(settings.shared_storage_path).absolute())},
    }
    names = filter(None, [settings.model, _NAME_PREFIX + "-".join(map(str, layer_ids))])
    words = ["vllm", "serve", target.location, "--served-model-name", *dict.fromkeys(names)]
    address = urlsplit(settings.url)
    if address.hostname in ("localhost", "127.0.0.1"):
        words += ["--host", "127.0.0.1"]
    if address.port:
        words += ["--port", str(address.port)]
    if target.hardware.runtime.trust_remote_code:
        words.append("--trust-remote-code")
    words += ["--speculative-config", json.dumps(speculative_config)]
    return shlex.join([*words, "--kv-transfer-config", json.dumps(kv_transfer_config)])


class ServedModel(LanguageModel):
    """`forward` asks the server, and has no gradients. Its `backend` serves only to replay rounds.

    The constructor probes the server.
    """

    def __init__(self, spec: ModelSpec, connection: "HiddenStateConnection", aux_layer_ids: Collection[int]) -> None:
        super().__init__(spec.load_embeddings_and_head().to(spec.hardware.dtype), spec.hardware, spec.name, spec=spec)
        self.connection = connection
        self.concurrency = connection.settings.concurrency
        self._pool = ThreadPoolExecutor(self.concurrency)
        # The threads that receive hidden states leave the GPU to training.
        self._final_norm = copy.deepcopy(find_final_norm(self._decoder)).to("cpu", torch.float32)
        self._layer_ids = self._served_layer_ids(server_layer_ids(spec, aux_layer_ids))
        self._probe()

    @cached_property
    def backend(self) -> DecodeBackend:
        return _ReplayOnlyBackend()

    def request(self, token_ids: list[int], aux_layer_ids: Sequence[int]) -> Future[HiddenStates]:
        """Begin to fetch the hidden states of one sequence. They arrive on the CPU, in the server's dtype."""
        return self._pool.submit(lambda: self.from_server(self.connection.prefill(token_ids), aux_layer_ids))

    @torch.no_grad()
    def from_server(self, states: Tensor, aux_layer_ids: Sequence[int]) -> HiddenStates:
        last = self._final_norm(states[:, -1].float()).to(states.dtype)
        return HiddenStates.of_layers(last, [states[:, self._layer_ids.index(each)] for each in aux_layer_ids])

    def forward(
        self,
        token_ids: Tensor,
        aux_layer_ids: Sequence[int] = (),
        images: Sequence[PromptImages | None] = (),
        *,
        compiled: bool = False,
    ) -> HiddenStates:
        assert not any(images)
        futures = [self.request(sequence, aux_layer_ids) for sequence in token_ids.tolist()]
        batch = HiddenStates(*map(torch.stack, zip(*(future.result() for future in futures), strict=True)))
        return batch.map(lambda states: states.to(self.device, self.hardware.dtype))

    def layer_input(self, token_ids: Tensor, layer_id: int) -> Tensor:
        return torch.cat([self.forward(part, [layer_id]).aux for part in token_ids.split(self.concurrency)])

    def _served_layer_ids(self, needed: list[int]) -> list[int]:
        """A server may extract more layers than this run needs."""
        url = self.connection.settings.url
        names = [name for name in self.connection.model_names() if re.fullmatch(_NAME_PREFIX + r"\d+(-\d+)*", name)]
        if not names:
            if len(needed) > 1:
                logger.warning("The server's model is not named for its layers, so they are taken to be %s.", needed)
            return needed
        served = sorted(set(map(int, names[0].removeprefix(_NAME_PREFIX).split("-"))))
        if not set(needed) <= set(served) or served[-1] != needed[-1]:
            raise self.connection.refusal(f"The server at {url} extracts the layers {served}, not {needed}.")
        return served

    @torch.no_grad()
    def _probe(self) -> None:
        """Our final norm and LM head must turn the last layer's hidden states into the tokens that the server chose."""
        connection = self.connection
        url = connection.settings.url
        prompt = connection.chat.tokenizer.encode(_PROBE_TEXT)[: max(1, connection.max_model_len - _PROBE_TOKENS)]
        token_ids, states = connection.probe(prompt, _PROBE_TOKENS)
        _, num_layers, hidden_size = states.shape
        if (num_layers, hidden_size) != (len(self._layer_ids), self.hidden_size):
            raise connection.refusal(
                f"The server at {url} sends {num_layers} hidden states of size {hidden_size} for a token, and this run "
                f"needs those of the layers {self._layer_ids}, of size {self.hidden_size}."
            )
        logits = self.lm_head(self.from_server(states, ()).last.to(self.device)).cpu()
        gaps = logits.amax(-1) - logits[range(len(token_ids)), token_ids]
        if not gaps.max() <= _MAX_LOGIT_GAP:
            raise connection.refusal(
                f"The hidden states from {url} do not give the tokens that it generated. Either its last layer ID is "
                f"not {self._layer_ids[-1]}, or it serves another model than {self.name}."
            )


def engine_without_drafter(
    target: LanguageModel, stop_ids: Collection[int], sampling: SamplingParams, batch_size: int
) -> GroupClient:
    if isinstance(target, ServedModel):
        return target.connection.engine(sampling)
    return Engine(target, stop_ids, autoregressive_config(sampling), batch_size=batch_size)


class _NoCache:
    def commit(self, slots: slice, seq_lens: Tensor, path: Tensor, path_lens: Tensor, is_chain: bool) -> None:
        pass

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        pass


class _ReplayOnlyBackend(DecodeBackend):
    can_truncate = True
    slow_reason = "The target ran on a vLLM server, and the drafter's rounds were replayed on its responses."

    def new_cache(self, max_batch_size: int, max_seq_len: int, max_tree_nodes: int) -> DecodeCache:
        return _NoCache()

    def cache_bytes(self, max_seq_len: int, max_tree_nodes: int) -> int:
        return 0

    def workspace_bytes(self, query_len: int, kv_len: int) -> int:
        return 0

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DraftsmithError("This policy cannot be replayed, and the target is on a server. Set eval.policy=chain:3.")
