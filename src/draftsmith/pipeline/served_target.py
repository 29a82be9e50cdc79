"""A run whose target is on a vLLM server: what it cannot do, how that server is started, and the connection to it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.served_model import ServedModel, server_command
from draftsmith.corpus.shared_storage import SharedStorage
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.engine.policy import PolicySpec
from draftsmith.errors import DraftsmithError
from draftsmith.export.engine_support import engine_without_hidden_states
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.drafter_init import DrafterInit
from draftsmith.utils.files import fingerprint, write_script

if TYPE_CHECKING:
    from draftsmith.corpus.hidden_state_server import HiddenStateConnection

logger = logging.getLogger(__name__)

COMMAND_FILE = "serve-hidden-states.sh"


class ServedTarget:
    """The constructor refuses what needs the target's layers. Without a drafter, the server only writes the corpus."""

    def __init__(self, recipe: Recipe, spec: ModelSpec, chat: ChatTokenizer, drafter_init: DrafterInit | None) -> None:
        assert recipe.corpus.server
        self._settings = recipe.corpus.server
        self._spec = spec
        self._chat = chat
        self._aux_layer_ids = drafter_init.info.aux_layer_ids if drafter_init else ()
        if spec.base != spec.name:
            raise _refusal(f"{spec.name} is an adapter, and the server's hidden states need the merged model")
        if drafter_init:
            _check_drafter(drafter_init)
        if reason := engine_without_hidden_states(spec, "vllm"):
            logger.warning("%s A later version may.", reason)
        self.command = server_command(spec, self._settings, self._aux_layer_ids)

    def write_command(self, out: Path) -> None:
        write_script(out / COMMAND_FILE, f'exec {self.command} "$@"')

    @contextmanager
    def in_use(self, out: Path, group: ProcessGroup, part: ProcessGroup | None) -> Iterator[None]:
        """The run's files leave the shared folder before the block, in case it crashed earlier, and after the block."""
        assert self._settings.shared_storage_path
        run_name = fingerprint(str(out.resolve())) + (f"-part{part.rank}" if part else "")
        self._storage = SharedStorage(Path(self._settings.shared_storage_path), run_name)
        group.run_on_main(self._storage.clear)
        try:
            yield
        finally:
            if "connection" in vars(self):
                faults = ", ".join(f"{fault} ({count:,}x)" for fault, count in self.connection.faults.items())
                self.connection.close()
                if faults:
                    logger.warning("Hidden states were asked for again, because a file %s.", faults)

    @cached_property
    def connection(self) -> "HiddenStateConnection":
        """It is made at first use, so a run that has nothing left to do needs no server."""
        from draftsmith.corpus.hidden_state_server import HiddenStateConnection  # The OpenAI client is slow to import.

        return HiddenStateConnection(self._settings, self._chat, self._storage, self.command)

    @cached_property
    def model(self) -> ServedModel:
        return ServedModel(self._spec, self.connection, self._aux_layer_ids)


def _check_drafter(drafter_init: DrafterInit) -> None:
    recipe = drafter_init.recipe
    if drafter_init.info.runs_target_layers:
        raise _refusal(f"{drafter_init.family.family} runs the target's first layers")
    if drafter_init.family is DraftModel and not recipe.draft:
        raise _refusal("without a --draft that suits the target, the draft model is cut from the target's layers")
    if "drafter_and_target" in recipe.trained_parts:
        raise _refusal("this recipe fine-tunes the target's layers")
    for text in (*recipe.eval.policies, *(policy for rival in recipe.eval.rivals.values() for policy in rival)):
        policy = PolicySpec.parse(text)
        if policy.kind == "chains" or policy.is_lossy:
            raise _refusal(f"the policy {text} cannot be replayed on the server's responses")


def _refusal(reason: str) -> DraftsmithError:
    return DraftsmithError(
        f"With corpus.server.shared_storage_path, the target's layers are not loaded here, but {reason}. "
        "Change that, or leave the key out."
    )
