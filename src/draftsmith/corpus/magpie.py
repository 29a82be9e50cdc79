"""Given the start of a user turn, the target writes a prompt itself (Magpie, arXiv 2406.08464).

Given the first words of one of the user's prompts too, it writes another like that one.
"""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from draftsmith.config.recipe import CorpusSettings, SamplingParams
from draftsmith.corpus.prompt_variety import FOLLOW_UP_TOKENS, NUM_FOLLOW_UPS, random_outline
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.engine.request import EngineClient, Request, finished_outputs
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation
from draftsmith.utils.files import file_lock, write_text
from draftsmith.utils.progress import progress
from draftsmith.utils.seeds import derive_seed

# The corpus's own temperature does not apply, because greedy decoding would write one prompt over and over.
SAMPLING = SamplingParams(temperature=1.0, top_k=200)
_MAX_CHAT_TOKENS = 96
_MAX_PLAIN_TOKENS = 16
_MAX_OPENING_TOKENS = 32
_PROMPTS_PER_FILE = 1024


def write_prompts(
    engine: EngineClient,
    chat: ChatTokenizer,
    folder: Path,
    num_prompts: int,
    seed: int,
    exclude: Collection[int],
    part: ProcessGroup,
    like: Sequence[Conversation] = (),
    varied: bool = False,
) -> None:
    """Write files until they hold `num_prompts` distinct prompts, or until one adds none. Existing files count."""
    new_rows = _varied_rows if varied and chat.tokenizer.chat_template else _new_rows

    def ensure_file(number: int, count: int) -> Path:
        path = folder / f"{number:05d}.jsonl"
        with file_lock(path):
            if not path.exists():
                seeds = [derive_seed(seed, "prompt", number, index) for index in range(count)]
                rows = _rows_like(like, engine, chat, seeds) if like else new_rows(engine, chat, seeds)
                write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
        return path

    num_files = 0
    keys: set[int] = set()
    with progress("Writing prompts", num_prompts) as advance:
        if part.world_size > 1:
            # These files are needed whatever they hold, so the parts can divide them.
            for number in part.shard(range(num_prompts // _PROMPTS_PER_FILE)):
                ensure_file(number, _PROMPTS_PER_FILE)
        while len(keys) < num_prompts:
            num_known = len(keys)
            count = min(_PROMPTS_PER_FILE, (num_prompts - num_known) * 5 // 4 + 4)  # Some will be duplicates.
            for line in ensure_file(num_files, count).read_text().splitlines():
                row = json.loads(line)
                key = Conversation(row.get("messages") or [{"role": "user", "content": row["prompt"]}]).key
                if key not in exclude:
                    keys.add(key)
            if len(keys) == num_known:
                break
            num_files += 1
            advance(min(len(keys), num_prompts) - num_known)
    if not (keys or like):
        raise DraftsmithError("The target wrote no usable prompt of its own. Pass --prompts FILE.")


def can_write_like(prompt: Conversation, chat: ChatTokenizer) -> bool:
    """A written prompt is text that gets the chat template, which a completion request never does."""
    return not prompt.raw or (prompt.raw == "text" and not chat.tokenizer.chat_template)


def num_turns(chat: ChatTokenizer, settings: CorpusSettings) -> int:
    return 1 + NUM_FOLLOW_UPS if settings.varied_prompts and chat.tokenizer.chat_template else 1


def most_conversation_tokens(chat: ChatTokenizer, settings: CorpusSettings) -> int:
    """The quarter on top is for text that tokenizes less well than it was generated."""
    messages = [{"role": "user", "content": "a"}]
    prompt = len(chat.encode(Conversation(messages), messages).token_ids) + _MAX_CHAT_TOKENS * 5 // 4
    # Each turn may become an example of its own, which holds the turns before it.
    first = prompt + settings.max_new_tokens
    return sum(first + turn * (FOLLOW_UP_TOKENS + settings.max_new_tokens) for turn in range(num_turns(chat, settings)))


def _new_rows(engine: EngineClient, chat: ChatTokenizer, seeds: list[int]) -> list[dict[str, Any]]:
    return [{"prompt": text} for text in _generate(engine, chat, seeds, [[]] * len(seeds)).values() if text]


def _varied_rows(engine: EngineClient, chat: ChatTokenizer, seeds: list[int]) -> list[dict[str, Any]]:
    outlines = list(map(random_outline, seeds))
    openings: list[Any] = [chat.tokenizer.encode(each.opening, add_special_tokens=False) for each in outlines]
    return [
        {"messages": [{"role": "user", "content": turn} for turn in (text, *outlines[index].follow_ups)]}
        for index, text in _generate(engine, chat, seeds, openings).items()
        if text and text != outlines[index].opening
    ]


def _rows_like(
    prompts: Sequence[Conversation], engine: EngineClient, chat: ChatTokenizer, seeds: list[int]
) -> list[dict[str, Any]]:
    """Each seed picks a prompt. The row keeps its system prompt, tools and template options, and its opening."""
    seeds = [seed for seed in seeds if can_write_like(prompts[seed % len(prompts)], chat)]
    originals = [prompts[seed % len(prompts)] for seed in seeds]
    first_turns = [next(each for each in one.messages if each["role"] == "user")["content"] for one in originals]
    encoded: list[Any] = [
        chat.tokenizer.encode(text, add_special_tokens=False, verbose=False) if isinstance(text, str) else []
        for text in first_turns
    ]
    openings = [token_ids[: min(_MAX_OPENING_TOKENS, 1 + len(token_ids) // 3)] for token_ids in encoded]
    rows = []
    for index, text in _generate(engine, chat, seeds, openings).items():
        original = originals[index]
        if text and text != first_turns[index]:
            system = [message for message in original.messages[:1] if message["role"] == "system"]
            row = {"messages": [*system, {"role": "user", "content": text}], "tools": original.tools}
            rows.append(row | {"chat_template_kwargs": original.template_kwargs})
    return rows


def _generate(engine: EngineClient, chat: ChatTokenizer, seeds: list[int], openings: list[list[int]]) -> dict[int, str]:
    """Return the usable prompts, each by the index of its seed."""
    prefix = chat.user_prefix()
    is_chat = bool(chat.tokenizer.chat_template)
    # A prompt must leave room for the rest of the template and for a response.
    room = max(1, (chat.max_model_len - len(prefix)) // 8)
    max_new_tokens = min(_MAX_CHAT_TOKENS if is_chat else _MAX_PLAIN_TOKENS, room)
    requests = [
        Request(prefix + opening[:room], max_new_tokens, seed) for opening, seed in zip(openings, seeds, strict=True)
    ]
    outputs = dict(enumerate(finished_outputs(engine, requests)))
    # A question that breaks off is a poor prompt, but some models hardly ever finish one.
    complete = {index: output for index, output in outputs.items() if output.finish_reason == "stop"}
    if is_chat and len(complete) >= len(seeds) / 4:
        outputs = complete
    return {
        index: chat.decode(output.request.prompt[len(prefix) :] + output.token_ids).strip()
        for index, output in outputs.items()
    }
