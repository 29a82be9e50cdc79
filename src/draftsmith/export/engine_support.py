"""`EngineSupport` says which engines can serve a drafter, and gives the command that starts each."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from draftsmith.config.recipe import ENGINE_NAMES, ExportFormat
from draftsmith.drafters.families.mtp import MTP
from draftsmith.drafters.mtp_checkpoint import MTPCheckpoint
from draftsmith.drafters.record import MERGED_TARGET, DrafterRecord, Tuned
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.engine.policy import chain_length, parse_schedule
from draftsmith.errors import DraftsmithError
from draftsmith.export.converter import Converter
from draftsmith.export.converters import converter_for
from draftsmith.export.engine_folder import check_engine_config
from draftsmith.export.loading import family_of, read_weights
from draftsmith.export.serve_commands import Serving
from draftsmith.models.model_spec import ModelSpec

FORMATS: tuple[ExportFormat, ...] = get_args(ExportFormat)
DEFAULT_SPECULATIVE_TOKENS = 3
# no_hidden_states.json is of these versions.
_VERSIONS = {"vLLM": "0.36.0", "SGLang": "1.0.1", "llama.cpp": "f5e6915c2"}


def engine_without_hidden_states(target: ModelSpec, format: ExportFormat, sglang_algorithm: str = "") -> str | None:
    """Say so if no_hidden_states.json lists the target for this engine."""
    engine = ENGINE_NAMES[format]
    if engine not in _VERSIONS:
        return None
    key = f"{engine} {sglang_algorithm}" if format == "sglang" else engine
    lacking = json.loads(Path(__file__).with_name("no_hidden_states.json").read_bytes())[key.lower()]
    if not (found := set(target.architectures) & set(lacking)):
        return None
    return f"{engine} {_VERSIONS[engine]} does not expose the hidden states of {min(found)} to a drafter."


@dataclass(frozen=True)
class EngineSupport:
    """The fields need no weights, so a recipe can be checked against its engine before training."""

    family: type[TrainableDrafter]
    config: Any  # a `DrafterConfig`, or a draft model's transformers config
    target: ModelSpec
    changes_target: bool = False
    policy: str | None = None
    tuned: Sequence[Tuned] = ()  # the latest first

    @classmethod
    def of(cls, name: str, record: DrafterRecord, target: ModelSpec) -> Self:
        """Describe the drafter that is stored at `name`."""
        family = family_of(name)
        if converter_for(family).replaces_target and record.format != "draftsmith":
            config = MTP.check_shipped(MTPCheckpoint(name, target.config), target.config)
        elif family.needs_hidden_states:
            config = read_weights(name, target.config, target.hardware.runtime.allow_pickle).config
            if record.export:
                config = config.model_copy(update=record.export.sizes)
        else:
            config = ModelSpec(name, target.hardware).config
        return cls(family, config, target, record.target_change is not None, record.policy, record.tuned)

    @property
    def converter(self) -> Converter:
        return converter_for(self.family)

    @property
    def formats(self) -> list[ExportFormat]:
        return [format for format in FORMATS if not self.unsupported_reason(format)]

    def formats_sharing(self, format: ExportFormat) -> list[ExportFormat]:
        """Return the other formats whose export would have the very same files."""
        formats = self.converter.formats if self.converter.replaces_target else ()
        return [other for other in formats if other != format] if format in formats else []

    @property
    def fixed_length(self) -> int | None:
        """Return the length of the chain, if the engines allow this drafter no other."""
        return self.config.depth if self.converter.drafts_whole_depth else None

    def serving(self, format: ExportFormat) -> Serving:
        """Engines draft chains. Their lengths are those that `tune` found for the engine, or else the policy's."""
        tuned = next((each.policy for each in self.tuned if each.is_for(format) and format != "draftsmith"), "none")
        lengths = {start: chain_length(policy) or 0 for start, policy in parse_schedule(tuned).items()}
        if not any(lengths.values()):
            policy = parse_schedule(self.policy or "none")[1]
            own = chain_length(policy and policy.without("context"))
            lengths = {1: self.fixed_length or own or DEFAULT_SPECULATIVE_TOKENS}
        layers = self.converter.openvino_layers(self.config, self.target) if format == "openvino" else None
        return Serving(self.converter, lengths, layers, self.converter.sglang_window(self.config))

    def check(self, format: ExportFormat) -> None:
        if reason := self.unsupported_reason(format):
            raise DraftsmithError(
                f"The format {format} cannot hold this {self.family.family} drafter: {reason}. "
                f"These can: {', '.join(self.formats)}."
            )
        if self.family.needs_hidden_states and format != "draftsmith" and not self.converter.replaces_target:
            check_engine_config(self.converter, self.config, format, self.target)

    def caveat(self, format: ExportFormat) -> str | None:
        caveats = [self.missing_hidden_states(format) or self.converter.caveat(format, self.config)]
        if self.serving(format).openvino_layers:
            caveats.append("OpenVINO GenAI would read other layers, so do not leave out the step that names them.")
        if format == "gguf":
            caveats.append("Replace target.gguf with your own GGUF file of the target.")
            if self.family.needs_hidden_states:
                caveats.append("Give the path of convert_hf_to_gguf.py in your checkout of llama.cpp.")
        if self._needs_merged_target(format):
            caveats.append(
                "The target is an adapter, which that engine does not load as a model. "
                f"Save the result of peft's merge_and_unload, and the tokenizer, in the folder {MERGED_TARGET}."
            )
        return " ".join(filter(None, caveats)) or None

    def missing_hidden_states(self, format: ExportFormat) -> str | None:
        """Say so if the engine could not feed this drafter. A later version may, so an export is still written."""
        if not (self.family.needs_hidden_states and self.config.aux_layer_ids):
            return None
        return engine_without_hidden_states(self.target, format, self.converter.sglang_algorithm)

    def command(self, format: ExportFormat, target: str, drafter: str) -> str:
        """Return the POSIX shell command that serves an export in this format. It may have several lines."""
        return self.serving(format).command(
            format, MERGED_TARGET if self._needs_merged_target(format) else target, drafter
        )

    def _needs_merged_target(self, format: ExportFormat) -> bool:
        return format not in ("draftsmith", "transformers") and self.target.base != self.target.name

    def unsupported_reason(self, format: ExportFormat) -> str | None:
        if format == "draftsmith":
            return None
        if format not in self.converter.formats:
            return f"{format if format == 'speculators' else ENGINE_NAMES[format]} does not support the family"
        if self.changes_target:
            return "it comes with an adapter for its target"
        return self.converter.unsupported_reason(format, self.config, self.target)
