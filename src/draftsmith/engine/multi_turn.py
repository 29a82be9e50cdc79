"""Runs conversations turn by turn, so that each turn sees the target's own earlier responses."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from draftsmith.engine.request import EngineClient, Request, RequestOutput
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation, Message
from draftsmith.utils.seeds import derive_seed


class Turn(NamedTuple):
    history: list[Message]
    given_response: Message | None  # the one in the prompt file


class Progress(NamedTuple):
    conversation_index: int
    output: RequestOutput
    fraction_done: float  # of the whole conversation


def turns(conversation: Conversation, keep_earlier_answers: bool = False) -> Generator[Turn, str | None, None]:
    """Yield each turn that needs a response. The caller sends the response's text, which joins the history."""
    messages = list(conversation.messages)
    history = []
    while messages:
        message = messages.pop(0)
        history.append(message)
        next_role = messages[0]["role"] if messages else None
        if message["role"] not in ("user", "tool") or next_role == "tool":
            continue
        given = messages.pop(0) if next_role == "assistant" else None
        is_last = not any(later["role"] in ("user", "tool") for later in messages)
        text = None
        if is_last or not (given and keep_earlier_answers):
            text = yield Turn(list(history), given)
        # The tool results that follow answer the file's calls, so those calls must stay.
        if given and (text is None or given.get("tool_calls")):
            history.append(given)
        else:
            history.append({"role": "assistant", "content": text or ""})


def first_prompt_messages(conversation: Conversation, keep_earlier_answers: bool = False) -> list[Message]:
    return next(turns(conversation, keep_earlier_answers)).history


def turn_seed(conversation_seed: int, turn: int) -> int:
    return derive_seed(conversation_seed, turn)


def stream_responses(
    engine: EngineClient,
    chat: ChatTokenizer,
    conversations: Sequence[Conversation],
    seeds: Sequence[int],
    max_new_tokens: int,
    keep_earlier_answers: bool = False,
) -> Iterator[Progress]:
    """Yield each output as it grows. A conversation that outgrows the context ends with the reason "context"."""
    remaining_turns = [turns(conversation, keep_earlier_answers) for conversation in conversations]
    turn_counts = [len(list(turns(conversation, keep_earlier_answers))) for conversation in conversations]
    next_prompts = {}
    for index, conversation in enumerate(conversations):
        next_prompts[index] = chat.encode(conversation, next(remaining_turns[index]).history)
        if not next_prompts[index].token_ids:
            raise DraftsmithError(f"{conversation.origin}: the prompt is empty. Give it some text.")
    turn = 0
    while next_prompts:
        indices = list(next_prompts)
        requests = [Request.of(next_prompts.pop(i), max_new_tokens, turn_seed(seeds[i], turn)) for i in indices]
        for output in engine.stream(requests):
            index = indices[output.index]
            if output.finish_reason and turn + 1 < turn_counts[index]:
                next_turn = remaining_turns[index].send(chat.decode(output.token_ids))
                prompt = chat.encode(conversations[index], next_turn.history)
                if len(prompt.token_ids) < chat.max_model_len:
                    next_prompts[index] = prompt
                else:
                    output.finish_reason = "context"
            # The sequences of a batch finish together, so counting only finished ones would not tell the time left.
            fraction = (turn + len(output.token_ids) / max_new_tokens) / turn_counts[index]
            is_done = output.finish_reason and index not in next_prompts
            yield Progress(index, output, 1.0 if is_done else fraction)
        turn += 1


def collect_responses(
    progress: Iterable[Progress],
    on_tokens: Callable[[RequestOutput], None] = lambda output: None,
    advance: Callable[[float], None] = lambda conversations: None,
) -> list[list[RequestOutput]]:
    """Return each conversation's outputs, one for each turn."""
    outputs: dict[int, list[RequestOutput]] = defaultdict(list)
    fractions: dict[int, float] = defaultdict(float)
    for index, output, fraction_done in progress:
        on_tokens(output)
        if output.finish_reason:
            outputs[index].append(output)
        advance(fraction_done - fractions[index])
        fractions[index] = fraction_done
    return [outputs[index] for index in sorted(outputs)]
