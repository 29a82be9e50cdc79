"""`EngineSupport` says which engines can serve a drafter, and gives the command that starts each."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.record import DrafterRecord
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.engine.policy import parse_schedule
from draftsmith.errors import DraftsmithError
from draftsmith.export.converter import Converter
from draftsmith.export.converters import converter_for
from draftsmith.export.gguf import GGUF_FILE
from draftsmith.export.loading import family_of, read_weights
from draftsmith.models.model_spec import ModelSpec

FORMATS: tuple[ExportFormat, ...] = get_args(ExportFormat)
_DEFAULT_SPECULATIVE_TOKENS = 3
_MERGED_TARGET = "merged-target"
_ENGINES = {"vllm": "vLLM 0.35.0", "speculators": "vLLM 0.35.0", "sglang": "SGLang 1.0.1"}  # of no_hidden_states.json

_TRANSFORMERS_SCRIPT = """python - <<'END'
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({target!r})
target = transformers.AutoModelForCausalLM.from_pretrained({target!r}, device_map="auto")
drafter = transformers.{auto}.from_pretrained({drafter!r}, dtype=target.dtype).to(target.device)
inputs = tokenizer("The sky is blue because", return_tensors="pt").to(target.device)
output = target.generate(**inputs, {arguments}, max_new_tokens=64)
print(tokenizer.decode(output[0]))
END"""


@dataclass(frozen=True)
class EngineSupport:
    """The fields need no weights, so a recipe can be checked against its engine before training."""

    family: type[TrainableDrafter]
    config: Any  # a `DrafterConfig`, or a draft model's transformers config
    target: ModelSpec
    changes_target: bool = False
    policy: str | None = None

    @classmethod
    def of(cls, name: str, record: DrafterRecord, target: ModelSpec) -> Self:
        """Describe the drafter that is stored at `name`."""
        family = family_of(name)
        if family.needs_hidden_states:
            config = read_weights(name, target.config, target.hardware.runtime.allow_pickle).config
            if record.export:
                config = config.model_copy(update=record.export.sizes)
        else:
            config = ModelSpec(name, target.hardware).config
        return cls(family, config, target, record.target_change is not None, record.policy)

    @property
    def converter(self) -> Converter:
        return converter_for(self.family)

    @property
    def formats(self) -> list[ExportFormat]:
        return [format for format in FORMATS if not self._unsupported_reason(format)]

    @property
    def num_speculative_tokens(self) -> int:
        """Engines draft a chain of this length. They run no other policy."""
        if self.converter.drafts_whole_depth:
            return self.config.depth
        policy = parse_schedule(self.policy)[1] if self.policy else None
        if policy and policy.kind == "chain" and not policy.options:
            return int(policy.size)
        return _DEFAULT_SPECULATIVE_TOKENS

    def check(self, format: ExportFormat) -> None:
        if reason := self._unsupported_reason(format):
            raise DraftsmithError(
                f"The format {format} cannot hold this {self.family.family} drafter: {reason}. "
                f"These can: {', '.join(self.formats)}."
            )

    def caveat(self, format: ExportFormat) -> str | None:
        caveats = [self.missing_hidden_states(format) or self.converter.caveat(format, self.config)]
        if self._needs_merged_target(format):
            caveats.append(
                "The target is an adapter, which that engine does not load as a model. "
                f"Save the result of peft's merge_and_unload, and the tokenizer, in the folder {_MERGED_TARGET}."
            )
        return " ".join(filter(None, caveats)) or None

    def missing_hidden_states(self, format: ExportFormat) -> str | None:
        """Say so if the engine could not feed this drafter. A later version may, so an export is still written."""
        if format not in _ENGINES or not (self.family.needs_hidden_states and self.config.aux_layer_ids):
            return None
        key = f"sglang {self.converter.sglang_algorithm.lower()}" if format == "sglang" else "vllm"
        lacking = json.loads(Path(__file__).with_name("no_hidden_states.json").read_bytes())[key]
        if not (found := set(self.target.architectures) & set(lacking)):
            return None
        return f"{_ENGINES[format]} does not expose the hidden states of {min(found)} to a drafter."

    def command(self, format: ExportFormat, target: str, drafter: str) -> str:
        """Return the POSIX shell command that serves an export in this format."""
        converter = self.converter
        num_tokens = self.num_speculative_tokens
        if self._needs_merged_target(format):
            target = _MERGED_TARGET
        match format:
            case "draftsmith":
                words = ["draftsmith", "generate", "--target", target, "--drafter", drafter]
                words += ["--prompt", "Why is the sky blue?"]
            case "vllm" | "speculators":
                # Without `method`, vLLM guesses it from the folder's name.
                config = {"method": converter.vllm_method, "model": drafter, "num_speculative_tokens": num_tokens}
                words = ["vllm", "serve", target, "--speculative-config", json.dumps(config)]
            case "sglang":
                words = ["python", "-m", "sglang.launch_server", "--model-path", target]
                words += ["--speculative-algorithm", converter.sglang_algorithm]
                words += ["--speculative-draft-model-path", drafter, *converter.sglang_flags(num_tokens).split()]
            case "gguf":
                words = ["llama-server", "-m", "target.gguf", "-md", f"{drafter}/{GGUF_FILE}"]
                words += ["--spec-type", "draft-simple", "--spec-draft-n-max", str(num_tokens)]
            case "transformers":
                arguments = "assistant_model=drafter"
                if converter.transformers_speculation_type:
                    arguments += f', speculation_type="{converter.transformers_speculation_type}"'
                auto_class = converter.transformers_class
                return _TRANSFORMERS_SCRIPT.format(target=target, drafter=drafter, auto=auto_class, arguments=arguments)
        return shlex.join(words)

    def _needs_merged_target(self, format: ExportFormat) -> bool:
        return format in _ENGINES and self.target.base != self.target.name

    def _unsupported_reason(self, format: ExportFormat) -> str | None:
        if format == "draftsmith":
            return None
        if format not in self.converter.formats:
            return "that engine does not support the family"
        if self.changes_target:
            return "it comes with an adapter for its target"
        return self.converter.unsupported_reason(format, self.config, self.target)
