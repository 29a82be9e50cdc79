"""Given the start of a user turn, the target writes a prompt itself (Magpie, arXiv 2406.08464)."""

import json
from collections.abc import Collection
from pathlib import Path

from draftsmith.config.recipe import SamplingParams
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
_PROMPTS_PER_FILE = 1024


def write_prompts(
    engine: EngineClient,
    chat: ChatTokenizer,
    folder: Path,
    num_prompts: int,
    seed: int,
    exclude: Collection[int],
    part: ProcessGroup,
) -> None:
    """Write files until they hold `num_prompts` distinct prompts, or until one adds none. Existing files count."""

    def ensure_file(number: int, count: int) -> Path:
        path = folder / f"{number:05d}.jsonl"
        with file_lock(path):
            if not path.exists():
                texts = _generate(engine, chat, [derive_seed(seed, "prompt", number, index) for index in range(count)])
                write_text(path, "".join(json.dumps({"prompt": text}) + "\n" for text in texts if text))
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
                key = Conversation([{"role": "user", "content": json.loads(line)["prompt"]}]).key
                if key not in exclude:
                    keys.add(key)
            if len(keys) == num_known:
                break
            num_files += 1
            advance(min(len(keys), num_prompts) - num_known)
    if not keys:
        raise DraftsmithError("The target wrote no usable prompt of its own. Pass --prompts FILE.")


def most_prompt_tokens(chat: ChatTokenizer) -> int:
    """The quarter on top is for text that tokenizes less well than it was generated."""
    messages = [{"role": "user", "content": "a"}]
    return len(chat.encode(Conversation(messages), messages).token_ids) + _MAX_CHAT_TOKENS * 5 // 4


def _generate(engine: EngineClient, chat: ChatTokenizer, seeds: list[int]) -> list[str]:
    prefix = chat.user_prefix()
    is_chat = bool(chat.tokenizer.chat_template)
    # A prompt must leave room for the rest of the template and for a response.
    room = max(1, (chat.max_model_len - len(prefix)) // 8)
    max_new_tokens = min(_MAX_CHAT_TOKENS if is_chat else _MAX_PLAIN_TOKENS, room)
    outputs = finished_outputs(engine, [Request(prefix, max_new_tokens, seed) for seed in seeds])
    # A question that breaks off is a poor prompt, but some models hardly ever finish one.
    complete = [output for output in outputs if output.finish_reason == "stop"]
    if is_chat and len(complete) >= len(seeds) / 4:
        outputs = complete
    return [chat.decode(output.token_ids).strip() for output in outputs]
