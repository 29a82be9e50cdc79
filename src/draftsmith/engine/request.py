"""What goes into an engine, and what comes out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from draftsmith.models.chat_tokenizer import TokenizedPrompt
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.vision import PromptImages

FinishReason = Literal["stop", "length", "context", "abort"]


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    seed: int = 0
    images: PromptImages | None = None
    final_len: int = 0  # for a turn of a chat: about how long its last turn will be, so that one slot holds them all
    return_hidden_states: bool = False  # for a server

    @classmethod
    def of(cls, prompt: TokenizedPrompt, max_new_tokens: int, seed: int) -> "Request":
        return cls(prompt.token_ids, max_new_tokens, seed, prompt.images)


class RoundStats(NamedTuple):
    """What one round of drafting and verifying did for one request."""

    num_accepted: int  # the draft tokens that became a part of the response
    num_verified: int  # those, and the first rejected position if there was one
    num_drafted: int
    last_node: int  # the node of the proposal at which the accepted path ended
    acceptance_probs: Sequence[float] = ()  # what an acceptance head predicted for the first verified drafts


@dataclass
class RequestOutput:
    index: int  # it counts the requests since the engine was last idle, and a follow-up keeps it
    request: Request
    token_ids: list[int] = field(default_factory=list)  # the new tokens, with the stop token
    rounds: list[RoundStats] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    hidden_states: HiddenStates | None = None  # each [seq_len, ...], once it has finished, if the engine keeps them

    @property
    def seq_len(self) -> int:
        return len(self.request.prompt) + len(self.token_ids)


# It is called once a finished output has been yielded, and returns the request for the chat's next turn, if any.
FollowUp = Callable[[RequestOutput], Request | None]


def no_follow_up(output: RequestOutput) -> None:
    return None


class EngineClient(Protocol):
    """Our engine and a client of a server both have this interface."""

    def stream(self, requests: Sequence[Request], follow_up: FollowUp = no_follow_up) -> Iterator[RequestOutput]: ...


class GroupClient(EngineClient, Protocol):
    def stream_groups(self, groups: Iterable[Sequence[Request]], follow_up: FollowUp) -> Iterator[RequestOutput]:
        """As `stream`, but a group is taken only when the earlier ones no longer fill the batch."""


def finished_outputs(engine: EngineClient, requests: Sequence[Request]) -> list[RequestOutput]:
    """Run the requests to their end, and return the outputs in the same order."""
    finished = [output for output in engine.stream(requests) if output.finish_reason]
    return sorted(finished, key=lambda output: output.index)
