"""Answers conversations turn by turn, each turn seeing the target's own earlier answers."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from draftsmith.engine.engine import EngineClient, Request, RequestOutput
from draftsmith.engine.sampling import derive_seed
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation, Message

# Yields the history before each answer, with the file's own answer if it has one. Is sent the new answer.
Turns = Generator[tuple[list[Message], Message | None], str | None, None]


def turns(conversation: Conversation, keep_earlier_answers: bool = False) -> Turns:
    messages, history = list(conversation.messages), []
    while messages:
        history.append(message := messages.pop(0))
        following = messages[0]["role"] if messages else None
        if message["role"] not in ("user", "tool") or following == "tool":
            continue
        given = messages.pop(0) if following == "assistant" else None
        is_earlier = any(later["role"] in ("user", "tool") for later in messages)
        text = None if given and is_earlier and keep_earlier_answers else (yield list(history), given)
        # The tool results that follow answer the file's calls, so those calls must stay.
        if given and (text is None or given.get("tool_calls")):
            history.append(given)
        else:
            history.append({"role": "assistant", "content": text or ""})


def first_prompt_messages(conversation: Conversation, keep_earlier_answers: bool = False) -> list[Message]:
    return next(turns(conversation, keep_earlier_answers))[0]


class Step(NamedTuple):
    row: int  # the conversation's
    reply: RequestOutput
    share: float  # of the conversation that is answered


def stream_answers(
    engine: EngineClient,
    chat: ChatTokenizer,
    conversations: Sequence[Conversation],
    seeds: Sequence[int],
    max_new_tokens: int,
    keep_earlier_answers: bool = False,
) -> Iterator[Step]:
    """Yields each reply as it grows. A conversation that outgrows the context ends there, its `finish` saying so."""
    scripts = [turns(conversation, keep_earlier_answers) for conversation in conversations]
    prompts = {row: chat.encode(conversations[row], next(script)[0]) for row, script in enumerate(scripts)}
    for row, prompt in prompts.items():
        if not prompt:
            raise DraftsmithError(f"{conversations[row].origin}: the prompt is empty. Give it some text.")
    turn_counts = [len(list(turns(conversation, keep_earlier_answers))) for conversation in conversations]
    for turn in range(max(turn_counts, default=0)):
        rows = list(prompts)
        requests = [Request(prompts.pop(row), max_new_tokens, derive_seed(seeds[row], turn)) for row in rows]
        for reply in engine.stream(requests) if requests else ():
            row = rows[reply.index]
            if reply.finish and turn + 1 < turn_counts[row]:
                history, _ = scripts[row].send(chat.decode(reply.token_ids))
                if len(prompt := chat.encode(conversations[row], history)) < chat.context:
                    prompts[row] = prompt
                else:
                    reply.finish = "context"
            # Rows of a batch finish together, so counting only finished ones would give no useful time left.
            share = (turn + len(reply.token_ids) / max_new_tokens) / turn_counts[row]
            yield Step(row, reply, 1.0 if reply.finish and row not in prompts else share)


def gather_answers(
    steps: Iterable[Step],
    on_tokens: Callable[[RequestOutput], None] = lambda reply: None,
    advance: Callable[[float], None] = lambda conversations: None,
) -> list[list[RequestOutput]]:
    """Each conversation's replies."""
    replies: dict[int, list[RequestOutput]] = defaultdict(list)
    shares: dict[int, float] = defaultdict(float)
    for row, reply, share in steps:
        on_tokens(reply)
        if reply.finish:
            replies[row].append(reply)
        advance(share - shares[row])
        shares[row] = share
    return [replies[row] for row in sorted(replies)]
