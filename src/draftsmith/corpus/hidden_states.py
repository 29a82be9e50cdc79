"""Keeps the target's states for a corpus: those it computes anyway as it writes, and any that are still missing."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.corpus.hidden_state_cache import DTYPE, HiddenStateCache
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.base import AcceptedTokens, CacheConfig, Drafter, DrafterState, Silent
from draftsmith.engine.engine import RequestOutput
from draftsmith.models.language_model import LanguageModel
from draftsmith.utils.progress import progress


@torch.no_grad()
def fill_states(corpus: Corpus, kept: HiddenStateCache, target: LanguageModel, team: ProcessGroup) -> None:
    missing = [shard for shard in team.shard(range(len(corpus.shard_sizes))) if not kept.has(shard)]
    with progress("Keeping the target's states", sum(corpus.shard_sizes[shard] for shard in missing)) as advance:
        for shard in missing:
            rows = []
            for tokens in corpus.shard(shard)["token_ids"].to_pylist():
                hidden, features = target.read(torch.tensor([tokens], device=target.device), kept.layers)
                rows.append(torch.cat([features, hidden], -1)[0].to("cpu", DTYPE))
                advance(1)
            kept.write(shard, rows)
    team.barrier()


class Recorder(Drafter, Silent):
    """It rides in the engine as a drafter that is never asked to guess."""

    family = "recorder"

    def __init__(self, target: LanguageModel, layers: Sequence[int]) -> None:
        super().__init__()
        self.feature_layers, self._device = tuple(layers), target.device
        self._width = (len(layers) + 1) * target.width
        self.cache_bytes_per_token = self._width * DTYPE.itemsize
        self._finished: dict[tuple[int, ...], Tensor] = {}  # by the tokens of prompt and reply

    def session(self, room: CacheConfig) -> DrafterState:
        self._states = torch.zeros(room.rows, room.capacity, self._width, dtype=DTYPE, device=self._device)
        return self

    def read(self, reading: AcceptedTokens) -> None:
        states = torch.cat([reading.features, reading.hidden], -1).to(DTYPE)
        slots = reading.start[:, None] + torch.arange(states.shape[1], device=self._device)
        self._states[reading.rows][torch.arange(len(slots), device=self._device)[:, None], slots] = states

    def copy(self, source: int, destination: int, length: int) -> None:
        self._states[destination, :length] = self._states[source, :length]

    def collect(self, reply: RequestOutput) -> None:
        if reply.finish:
            # The last token was never read, and nothing is learnt from it.
            states = F.pad(self._states[reply.row, : reply.length - 1], (0, 0, 0, 1))
            self._finished[(*reply.request.prompt, *reply.token_ids)] = states.cpu()

    def take(self, rows: Sequence[Example]) -> list[Tensor]:
        """The states of rows that were just written. The rest, of earlier turns, are dropped."""
        finished, self._finished = self._finished, {}
        return [finished[tuple(row.token_ids)] for row in rows]
