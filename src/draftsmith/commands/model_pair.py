"""A named target and drafter, outside a run: checked, loaded, measured and tuned."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from draftsmith.cli.flags import as_flags
from draftsmith.config.recipe import DecodingSettings, EvalSettings, RuntimeSettings, TemplateSettings
from draftsmith.corpus.reader import Corpus
from draftsmith.distributed.placement import Placement
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.drafters.base import Drafter
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.speculative_config import parse_schedule
from draftsmith.errors import DraftsmithError
from draftsmith.eval.evaluation import Evaluation
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.export.loading import (
    RECORD,
    DrafterRecord,
    Tuned,
    check_drafter,
    load_drafter,
    load_target,
    read_record,
    weights_digest,
)
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.execution import Execution
from draftsmith.models.hardware import choose_hardware, explained_out_of_memory
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation
from draftsmith.report.files import write_report
from draftsmith.tune.calibration import CalibrationSet
from draftsmith.tune.policy_search import tune_policies
from draftsmith.utils.files import run_lock

logger = logging.getLogger(__name__)

_FEWEST_UNSEEN = 10


class ModelPair:
    """Making one checks the pair, and loads no weights."""

    def __init__(
        self,
        target: str | Path | None,
        drafter: str | Path | None,
        runtime: RuntimeSettings,
        settings: DecodingSettings,
    ) -> None:
        self.drafter_name, self.settings = str(drafter or ""), settings
        if settings.policy:
            parse_schedule(settings.policy)
        self.record = record = read_record(self.drafter_name) if drafter else None
        if not (target := target or (record.target if record else None)):
            raise DraftsmithError("Pass --target MODEL. It can be left out only for a drafter that records its own.")
        self.checkpoint = ModelSpec(str(target), choose_hardware(runtime))
        self.chat = ChatTokenizer(self.checkpoint, record.template if record else TemplateSettings())
        if drafter:
            check_drafter(self.drafter_name, self.checkpoint)

    @classmethod
    def sharing_a_target(
        cls, target: str | Path | None, drafters: Sequence[str], runtime: RuntimeSettings, settings: DecodingSettings
    ) -> list["ModelPair"]:
        """By default the first target that any of them records, whose drafter then comes first."""
        records = {name: read_record(name) for name in drafters}
        target = target or next((record.target for record in records.values() if record), None)
        return [cls(target, name, runtime, settings) for name in sorted(drafters, key=lambda name: not records[name])]

    def load_target(self) -> LanguageModel:
        if not self.drafter_name:
            return LanguageModel.load(self.checkpoint)
        return load_target(self.checkpoint, self.drafter_name)

    def load_drafter(self, target: LanguageModel) -> Drafter:
        """With the policies that `tune` found for this hardware, if it has any."""
        drafter = load_drafter(self.drafter_name, target)
        drafter.policy = self.tuned_policy(self.settings) or drafter.policy
        return drafter

    def tuned_policy(self, settings: DecodingSettings) -> str | None:
        """What `tune` stored with the drafter for this hardware, and for greedy or sampled decoding."""
        every = self.record.tuned if self.record else []
        policy = next((tuned.policy for tuned in every if tuned.holds_for(self._hardware, settings.greedy)), None)
        if every and not (policy or settings.policy):
            logger.info("%s was tuned for other hardware or sampling. See `draftsmith tune`.", self.drafter_name)
        return policy

    def identity(self, conversations: Sequence[Conversation]) -> dict[str, Any]:
        """What a report says was measured."""
        seen = self._in_corpus(conversations)
        if count := sum(conversation.key in seen for conversation in conversations):
            logger.warning("%d of these prompts are in the corpus of %s, which flatters it.", count, self.drafter_name)
        return {
            "target": self.checkpoint.name,
            "target_revision": self.checkpoint.revision,
            "drafter": self.drafter_name,
            "drafter_weights": weights_digest(self.drafter_name),
            "target_change": self.record.target_change if self.record else None,
            "prompts_in_corpus": count,
        }

    @explained_out_of_memory()
    def evaluate(self, conversations: list[Conversation], seed: int, out: Path, team: ProcessGroup) -> dict[str, Any]:
        settings = self.checked(conversations)
        with run_lock(out) if team.is_main else nullcontext():
            content = self.identity(conversations) if team.is_main else {}  # which reads all of the drafter's weights
            placement = Placement(self.checkpoint, team)
            self.checkpoint = placement.spec
            if decoders := placement.inference_group:
                target = self.load_target()
                evaluation = Evaluation(target, self.chat, conversations, settings, seed, decoders)
                content |= evaluation.measure(self.load_drafter(target), {})
                content["command"] = self._command(content["policy_table"] or content["policy"], seed, out)
            report = team.run_on_main(lambda: write_report(out, content))
        logger.info("The report is in %s.", out / "report.html")
        return report

    @explained_out_of_memory()
    def tune(self, conversations: list[Conversation], seed: int) -> dict[str, Any]:
        settings = self.checked([])
        chosen, others = self._split_for_tuning(conversations, settings, seed)
        self.checked([*chosen, *others])
        target = self.load_target()
        encoded = [self.chat.encode(prompt, first_prompt_messages(prompt)) for prompt in chosen]
        trial = CalibrationSet(target, self.chat, settings, encoded, len(encoded) or settings.tuning_rows)
        check = Evaluation(target, self.chat, others, settings, seed)
        with Execution().record() as execution:
            found = tune_policies(trial, load_drafter(self.drafter_name, target), check, settings.batch_sizes)
        tuned = Tuned(hardware=self._hardware, greedy=settings.greedy, **found)
        path = Path(self.drafter_name, RECORD)
        # After a fallback, some policies were timed in CUDA graphs or compiled and others were not.
        is_stored = path.is_file() and not execution.fallbacks
        if is_stored:
            record = DrafterRecord.read(path)
            record.tuned = [tuned, *(old for old in record.tuned if not old.holds_for(self._hardware, settings.greedy))]
            record.write(path)
        fallbacks = list(execution.fallbacks)
        return {"drafter": self.drafter_name, **tuned.model_dump(), "is_stored": is_stored, "fallbacks": fallbacks}

    def checked(self, conversations: list[Conversation]) -> EvalSettings:
        assert isinstance(self.settings, EvalSettings)
        for conversation in conversations:
            self.chat.check_fits(conversation, first_prompt_messages(conversation))
        return self.settings

    def _in_corpus(self, conversations: Sequence[Conversation]) -> set[int]:
        """Known only while the drafter lies in its run, beside a corpus."""
        folder = Path(self.drafter_name).resolve()
        if self.record and folder.name == "drafter" and folder.with_name("recipe.yaml").exists():
            with suppress(DraftsmithError):
                return Corpus(folder.parent).holds({conversation.key for conversation in conversations})
        return set()

    def _split_for_tuning(
        self, conversations: list[Conversation], settings: EvalSettings, seed: int
    ) -> tuple[list[Conversation], list[Conversation]]:
        """Those to choose on, where none means the built-in ones, and those to check the choice on."""
        # On its own corpus a drafter is accepted more, and would be given too deep a policy.
        seen = self._in_corpus(conversations)
        unseen = [conversation for conversation in conversations if conversation.key not in seen]
        if seen and len(unseen) < _FEWEST_UNSEEN:
            logger.warning(
                "The drafter's corpus holds all but %d of these prompts, so built-in ones serve.", len(unseen)
            )
            return [], evaluation_prompts(EvalSettings(), seed)[0]
        if seen:
            logger.info("%d prompts are in the drafter's corpus, and are left out.", len(conversations) - len(unseen))
        if not settings.prompts:
            return [], unseen
        if not (count := min(settings.tuning_rows, len(unseen) // 2)):
            raise DraftsmithError("Tuning needs two prompts at least: some to choose on, and others to check.")
        return unseen[:count], unseen[count:][: settings.timed_rows + 3 * max(settings.batch_sizes)]

    @property
    def _hardware(self) -> dict[str, str | int]:
        """As far as it decides which policy is best."""
        hardware = self.checkpoint.hardware
        names = ("device", "dtype", "threads") if hardware.device.type == "cpu" else ("device", "dtype")
        return {name: hardware.describe()[name] for name in names}

    def _command(self, policy: str, seed: int, out: Path) -> str:
        settings = self.checked([])
        names = {"rows", "timed_rows", "batch_size", "max_new_tokens", "temperature", "top_p", "top_k"}
        chosen = {"target": self.checkpoint.name, "drafter": self.drafter_name, "policy": policy, "seed": seed}
        chosen |= settings.model_dump(include=names) | self.checkpoint.hardware.runtime.model_dump(
            exclude_defaults=True
        )
        chosen |= {"batch_sizes": ",".join(map(str, settings.batch_sizes)), "no_text": not settings.keep_text}
        chosen |= {"dtype": self._hardware["dtype"], "out": f"{out}-again"}
        return shlex.join(["draftsmith", "eval", *as_flags(chosen, settings.prompts)])


@explained_out_of_memory()
def measure_side_by_side(
    pairs: Sequence[ModelPair], conversations: list[Conversation], seed: int
) -> dict[str, dict[str, Any]]:
    """A report's figures for each drafter. All have the first one's target and template."""
    first = pairs[0]
    settings = first.checked(conversations)
    for pair in pairs:
        if pair.record and pair.record.target_change is not None:
            raise DraftsmithError(
                f"{pair.drafter_name} changes the target, so it shares no baseline. Measure it with `draftsmith eval`."
            )
    identities = {pair.drafter_name: pair.identity(conversations) for pair in pairs}
    target = LanguageModel.load(first.checkpoint)
    drafters = {pair.drafter_name: pair.load_drafter(target) for pair in pairs}
    figures = Evaluation(target, first.chat, conversations, settings, seed).side_by_side(drafters)
    return {name: identity | figures[name] for name, identity in identities.items()}
