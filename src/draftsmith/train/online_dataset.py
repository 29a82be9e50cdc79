"""Online speculative decoding (arXiv 2310.07177): a step decodes the next prompts, and learns from the corrections.

The paper's code trains on the position after a correction, and counts a bonus token as an error. Here a token is in
the loss mask only if it replaced a rejected draft.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.base import Drafter
from draftsmith.engine.engine import Engine
from draftsmith.engine.multi_turn import collect_responses, stream_responses
from draftsmith.engine.replay import ReplayEngine, TargetTrace, can_replay
from draftsmith.engine.request import RequestOutput
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.prompts import Conversation
from draftsmith.train.dataset import Dataset
from draftsmith.utils.seeds import derive_seed


class _DecodedTurn(NamedTuple):
    example: Example
    counts: dict[str, int]


@dataclass
class OnlineDataset(Dataset):
    """`engine` decodes with the drafter that is being trained. It sees each prompt before it has learnt from it."""

    engine: Engine
    frozen: Drafter  # the drafter as it began, which shows what the updates gain
    chat: ChatTokenizer
    prompts: Sequence[Conversation]
    max_new_tokens: int
    seed: int
    group: ProcessGroup

    def __post_init__(self) -> None:
        self.steps_per_epoch = math.ceil(len(self.prompts) / self.engine.batch_size)
        self._hidden_states: dict[Hashable, HiddenStates] = {}

    def examples(self, step: int) -> list[Example]:
        start = step % self.steps_per_epoch * self.engine.batch_size
        prompts = self.prompts[start : start + self.engine.batch_size]
        seeded = [(prompt, derive_seed(self.seed, "stream", step, index)) for index, prompt in enumerate(prompts)]
        decoded = [turn for turns in self.group.map(seeded, self._decode) for turn in turns]
        totals = Counter(stream_prompts=len(prompts))
        for turn in decoded:
            totals.update(turn.counts)
        self.metrics = dict(totals)
        return [turn.example for turn in decoded]

    def hidden_states(self, example: Example) -> HiddenStates | None:
        """Return the target's hidden states for an example of the last step, if they were kept."""
        return self._hidden_states.get(example.target_input)

    def _decode(self, seeded: Sequence[tuple[Conversation, int]]) -> list[list[_DecodedTurn]]:
        """Return the turns of each conversation."""
        self._hidden_states.clear()
        if not seeded:
            return []
        engine = self.engine
        prompts, seeds = zip(*seeded, strict=True)
        by_prompt = collect_responses(stream_responses(engine, self.chat, prompts, seeds, self.max_new_tokens))
        outputs = [output for own_outputs in by_prompt for output in own_outputs]
        counts = [{"stream_tokens": len(out.token_ids) - 1, "stream_rounds": len(out.rounds)} for out in outputs]
        trace = TargetTrace(engine.target, outputs, self.frozen.aux_layer_ids)
        if can_replay(engine.config, self.frozen):
            for replayed in ReplayEngine(engine.target, trace, engine.config, self.frozen, engine.batch_size).run():
                counts[replayed.index]["stream_frozen_rounds"] = len(replayed.rounds)
        # Another rank may train on these examples, and computes their states faster than we could send them.
        if self.group.world_size == 1:
            self._keep_hidden_states(trace, outputs)

        decoded: list[list[_DecodedTurn]] = []
        remaining_counts = iter(counts)
        for prompt, own_outputs in zip(prompts, by_prompt, strict=True):
            examples = [_as_example(output, prompt.key) for output in own_outputs]
            decoded.append([_DecodedTurn(example, next(remaining_counts)) for example in examples])
        return decoded

    def _keep_hidden_states(self, trace: TargetTrace, outputs: list[RequestOutput]) -> None:
        layer_inputs = [trace.layer_inputs[layer_id] for layer_id in self.frozen.aux_layer_ids]
        padded = HiddenStates.of_layers(trace.last_states, layer_inputs)
        for output, last, aux in zip(outputs, padded.last, padded.aux, strict=True):
            self._hidden_states[_as_example(output).target_input] = HiddenStates(
                last[: output.seq_len], aux[: output.seq_len]
            )


def _as_example(output: RequestOutput, prompt_key: int = 0) -> Example:
    token_ids = output.request.prompt + output.token_ids
    return Example(token_ids, corrections(output), prompt_key, images=output.request.images)


def corrections(output: RequestOutput) -> list[bool]:
    """Return, for each token of the prompt and the response, whether it replaced a rejected draft."""
    mask = [False] * (len(output.request.prompt) + 1)  # The prefill gives the response's first token.
    for stats in output.rounds:
        mask += [False] * stats.num_accepted + [stats.num_verified > stats.num_accepted]
    return mask[: output.seq_len]
