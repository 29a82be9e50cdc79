"""`EngineSupport` says which engines can serve a drafter, and gives the command that starts each."""

import json
import shlex
from dataclasses import dataclass
from typing import Any, Self, get_args

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.base import TrainableDrafter
from draftsmith.drafters.record import DrafterRecord
from draftsmith.errors import DraftsmithError
from draftsmith.export.converters import converter_for
from draftsmith.export.converters.base import Converter
from draftsmith.export.converters.gguf import GGUF_FILE
from draftsmith.export.loading import family_of, read_weights
from draftsmith.models.model_spec import ModelSpec

FORMATS: tuple[ExportFormat, ...] = get_args(ExportFormat)

_TRANSFORMERS_SCRIPT = """python - <<'END'
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({target!r})
target = transformers.AutoModelForCausalLM.from_pretrained({target!r}, device_map="auto")
drafter = transformers.{auto_class}.from_pretrained({drafter!r}, dtype=target.dtype).to(target.device)
inputs = tokenizer("The sky is blue because", return_tensors="pt").to(target.device)
output = target.generate(**inputs, {arguments}, max_new_tokens=64)
print(tokenizer.decode(output[0]))
END"""


@dataclass(frozen=True)
class EngineSupport:
    """These fields need no weights, so a recipe can be checked against its engine before training."""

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
        return self.converter.num_speculative_tokens(self.config, self.policy)

    def check(self, format: ExportFormat) -> None:
        if reason := self._unsupported_reason(format):
            raise DraftsmithError(
                f"The format {format} cannot hold this {self.family.family} drafter: {reason}. "
                f"These can: {', '.join(self.formats)}."
            )

    def caveat(self, format: ExportFormat) -> str | None:
        return self.converter.caveat(format, self.config)

    def command(self, format: ExportFormat, target: str, drafter: str) -> str:
        """Return the POSIX shell command that serves an export in this format."""
        match format:
            case "draftsmith":
                models = ["--target", target, "--drafter", drafter]
                return shlex.join(["draftsmith", "generate", *models, "--prompt", "Why is the sky blue?"])
            case "transformers":
                return self._transformers_command(target, drafter)
            case "vllm" | "speculators":
                return self._vllm_command(target, drafter)
            case "sglang":
                return self._sglang_command(target, drafter)
            case "gguf":
                return self._llama_cpp_command(drafter)

    def _unsupported_reason(self, format: ExportFormat) -> str | None:
        if format == "draftsmith":
            return None
        if format not in self.converter.formats:
            return "that engine does not support the family"
        if self.changes_target:
            return "it comes with an adapter for its target"
        return self.converter.unsupported_reason(format, self.config, self.target)

    def _transformers_command(self, target: str, drafter: str) -> str:
        arguments = "assistant_model=drafter"
        if self.converter.transformers_speculation_type:
            arguments += f', speculation_type="{self.converter.transformers_speculation_type}"'
        auto_class = self.converter.transformers_class
        return _TRANSFORMERS_SCRIPT.format(target=target, drafter=drafter, auto_class=auto_class, arguments=arguments)

    def _vllm_command(self, target: str, drafter: str) -> str:
        speculative_config = {
            "method": self.converter.vllm_method,  # or vLLM guesses it from the folder's name
            "model": drafter,
            "num_speculative_tokens": self.num_speculative_tokens,
        }
        return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(speculative_config)])

    def _sglang_command(self, target: str, drafter: str) -> str:
        words = ["python", "-m", "sglang.launch_server", "--model-path", target]
        words += ["--speculative-algorithm", self.converter.sglang_algorithm, "--speculative-draft-model-path", drafter]
        for flag, value in self.converter.sglang_flags(self.num_speculative_tokens).items():
            words += [flag, str(value)]
        return shlex.join(words)

    def _llama_cpp_command(self, drafter: str) -> str:
        words = ["llama-server", "-m", "target.gguf", "-md", f"{drafter}/{GGUF_FILE}"]
        words += ["--spec-type", "draft-simple", "--spec-draft-n-max", str(self.num_speculative_tokens)]
        return shlex.join(words)
