"""Prompts from nowhere: given the opening of a user turn, the target writes the rest (Magpie, arXiv 2406.08464)."""

import json
from collections.abc import Collection
from pathlib import Path

from draftsmith.config.recipe import SamplingParams
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.engine.engine import EngineClient, Request, finished_outputs
from draftsmith.engine.sampling import derive_seed
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation
from draftsmith.utils.files import file_lock, write_text
from draftsmith.utils.progress import progress

# Whatever the corpus's temperature: greedy decoding would write one prompt over and over.
SAMPLING = SamplingParams(temperature=1.0, top_k=200)
_CHAT_TOKENS, _PLAIN_TOKENS = 96, 16
_FILE_ROWS = 1024


def write_own_prompts(
    writer: EngineClient,
    chat: ChatTokenizer,
    folder: Path,
    rows: int,
    seed: int,
    exclude: Collection[int],
    part: ProcessGroup,
) -> None:
    """Writes files until they hold `rows` distinct prompts or stop gaining any. Files already there count."""
    opening, is_chat = chat.user_opening(), bool(chat.tokenizer.chat_template)
    # The finished prompt must leave room for the rest of the template and for a reply.
    limit = max(1, min(_CHAT_TOKENS if is_chat else _PLAIN_TOKENS, (chat.context - len(opening)) // 8))

    def file(number: int, count: int) -> Path:
        with file_lock(path := folder / f"{number:05d}.jsonl"):
            if not path.exists():
                seeds = [derive_seed(seed, "prompt", number, row) for row in range(count)]
                replies = finished_outputs(writer, [Request(opening, limit, row_seed) for row_seed in seeds])
                # A question that breaks off makes a poor prompt, unless the model hardly ever finishes one.
                whole = [reply for reply in replies if reply.finish == "stop"]
                usable = whole if is_chat and len(whole) >= count / 4 else replies
                texts = [chat.decode(reply.token_ids).strip() for reply in usable]
                write_text(path, "".join(json.dumps({"prompt": text}) + "\n" for text in texts if text))
        return path

    files: list[Path] = []
    keys: set[int] = set()
    with progress("Writing prompts", rows) as advance:
        # These are needed whatever they hold, so processes can divide them.
        for number in part.shard(range(rows // _FILE_ROWS)) if part.world_size > 1 else ():
            file(number, _FILE_ROWS)
        while (known := len(keys)) < rows:
            with (path := file(len(files), min(_FILE_ROWS, (rows - known) * 5 // 4 + 4))).open() as lines:
                written = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
            keys.update(key for messages in written if (key := Conversation(messages).key) not in exclude)
            if len(keys) == known:
                break
            files.append(path)
            advance(min(len(keys), rows) - known)
    if not files:
        raise DraftsmithError("The target wrote no usable prompt of its own. Pass --prompts FILE.")
