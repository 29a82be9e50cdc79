"""A named target and drafter, put to work outside a run: generating, or being measured."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from draftsmith.config import Decoding, EvalSettings, Runtime, Template
from draftsmith.decode.engine import Engine, Reply
from draftsmith.decode.sampling import derive_seed
from draftsmith.decode.strategy import PolicySpec, plain_strategy
from draftsmith.decode.turns import answer, first_history
from draftsmith.errors import DraftsmithError
from draftsmith.eval.measure import Evaluation
from draftsmith.eval.report import write_report
from draftsmith.eval.tuning import strategy_for
from draftsmith.formats.drafter import check_drafter, load_drafter, load_target, read_record, weights_digest
from draftsmith.formats.files import sole_writer
from draftsmith.progress import progress
from draftsmith.prompts import Conversation
from draftsmith.ranks import Team
from draftsmith.target.chat import Chat
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.hardware import choose_hardware, explained_out_of_memory
from draftsmith.target.model import LanguageModel
from draftsmith.target.placement import Placement

logger = logging.getLogger(__name__)


class Inference:
    """Making one checks the pair, and loads no weights."""

    def __init__(
        self, target: str | Path | None, drafter: str | Path | None, runtime: Runtime, settings: Decoding
    ) -> None:
        self.drafter_name, self.settings = str(drafter or ""), settings
        if settings.policy:
            PolicySpec.parse(settings.policy)
        record = read_record(self.drafter_name) if drafter else None
        self._target_change = record.target_change if record else None
        if not (target := target or (record.target if record else None)):
            raise DraftsmithError("Pass --target MODEL. It can be left out only for a drafter that records its own.")
        self.checkpoint = Checkpoint(str(target), choose_hardware(runtime))
        self.chat = Chat(self.checkpoint, record.template if record else Template())
        if drafter:
            check_drafter(self.drafter_name, self.checkpoint)

    @explained_out_of_memory()
    def generate(
        self, conversations: list[Conversation], seed: int, on_text: Callable[[str], object] | None
    ) -> list[tuple[str, Reply]]:
        chat, settings = self.chat, self.settings
        for conversation in conversations:
            chat.check_fits(conversation, first_history(conversation, keep_earlier_answers=True))
        target = (
            load_target(self.checkpoint, self.drafter_name)
            if self.drafter_name
            else LanguageModel.load(self.checkpoint)
        )
        drafter = load_drafter(self.drafter_name, target) if self.drafter_name else None
        strategy = strategy_for(drafter, settings, target, chat) if drafter else plain_strategy(settings)
        if strategy.is_lossy:
            logger.warning("Typical acceptance is LOSSY: these replies do not follow the target's distribution.")
        engine = Engine(target, chat.stop_ids, strategy, drafter, settings.batch_size)
        seeds = [derive_seed(seed, row) for row in range(len(conversations))]
        ask = partial(answer, engine, chat, conversations, seeds, settings.max_new_tokens, keep_earlier_answers=True)
        if on_text:
            answers = ask(on_tokens=_streaming(chat, on_text))
        else:
            with progress("Generating", len(conversations)) as advance:
                answers = ask(advance=advance)
        replies = [turns[-1] for turns in answers]
        if cut := sum(reply.finish == "context" for reply in replies):
            logger.warning("%d of the replies stopped at the end of the context, %d tokens.", cut, chat.context)
        return [(chat.decode(reply.token_ids), reply) for reply in replies]

    @explained_out_of_memory()
    def evaluate(self, conversations: list[Conversation], seed: int, out: Path, team: Team) -> dict[str, Any]:
        assert isinstance(self.settings, EvalSettings)
        for conversation in conversations:
            self.chat.check_fits(conversation, first_history(conversation))
        content = {
            "target": self.checkpoint.name,
            "target_revision": self.checkpoint.revision,
            "drafter": self.drafter_name,
            "drafter_weights": weights_digest(self.drafter_name),
            "target_change": self._target_change,
        }
        with sole_writer(out) if team.is_first else nullcontext():
            if decoders := Placement(self.checkpoint, team).decoders:
                target = load_target(self.checkpoint, self.drafter_name)
                evaluation = Evaluation(target, self.chat, conversations, self.settings, seed, decoders)
                content |= evaluation.measure(load_drafter(self.drafter_name, target), {})
            report = team.first_does(lambda: write_report(out, content))
        logger.info("The report is in %s.", out / "report.md")
        return report


def _streaming(chat: Chat, on_text: Callable[[str], object]) -> Callable[[Reply], None]:
    sent = 0

    def send_new_text(reply: Reply) -> None:
        nonlocal sent
        text = chat.decode(reply.token_ids)
        # A character may span tokens, and until its last one it decodes as U+FFFD.
        text = text if reply.finish else text.rstrip("\ufffd")
        if len(text) > sent:
            on_text(text[sent:])
            sent = len(text)

    return send_new_text
