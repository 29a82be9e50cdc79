"""What each engine can run, and the command that makes it do so."""

import json
import shlex
from dataclasses import dataclass
from typing import Any, get_args

from torch import nn

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.base import TrainableDrafter
from draftsmith.engine.speculative_config import PolicySpec
from draftsmith.errors import DraftsmithError
from draftsmith.export.converters.gguf import GGUF, gguf_obstacle
from draftsmith.export.loading import DrafterRecord, family_of, read_stored
from draftsmith.models.model_spec import ModelSpec

FORMATS: tuple[ExportFormat, ...] = get_args(ExportFormat)

_FAMILIES = {
    "transformers": {"standalone", "dflash"},
    "vllm": {"standalone", "eagle3", "dflash", "dspark", "medusa"},
    "sglang": {"standalone", "eagle3", "dflash"},
    "speculators": {"eagle3", "dflash", "dspark"},
    "gguf": {"standalone"},
}
_PROMPT = "Why is the sky blue?"


@dataclass(frozen=True)
class EngineSupport:
    """All that decides which engines can run a drafter. It is known before training."""

    family: type[TrainableDrafter]
    sizes: Any  # as in `Outline`
    target: ModelSpec
    changes_target: bool = False
    policy: str | None = None

    @classmethod
    def of(cls, name: str, record: DrafterRecord, target: ModelSpec) -> "EngineSupport":
        family, hardware = family_of(name), target.hardware
        if family.reads_target:
            sizes = read_stored(name, target.config, hardware.runtime.allow_pickle).sizes
            sizes = sizes.model_copy(update=record.export.sizes) if record.export else sizes
        else:
            sizes = ModelSpec(name, hardware).config
        return cls(family, sizes, target, record.target_change is not None, record.policy)

    @property
    def kind(self) -> str:
        return self.family.family if self.family.reads_target else "standalone"

    @property
    def formats(self) -> list[ExportFormat]:
        return [format for format in FORMATS if not self._obstacle(format)]

    @property
    def drafts(self) -> int:
        """In a round. Engines draft a chain of one length."""
        if self.kind in ("dflash", "dspark", "medusa"):
            return self.sizes.depth
        policy = PolicySpec.parse(self.policy or "chain:3")
        return int(policy.size) if policy.kind == "chain" and not policy.options else 3

    def check(self, format: ExportFormat) -> None:
        if obstacle := self._obstacle(format):
            raise DraftsmithError(
                f"The format {format} cannot hold this {self.family.family} drafter: {obstacle}. "
                f"These can: {', '.join(self.formats)}."
            )

    def loses_vocabulary(self, format: ExportFormat) -> bool:
        return (self.kind, format) == ("dflash", "transformers") and self.sizes.is_reduced

    def caveat(self, format: ExportFormat) -> str | None:
        if (self.kind, format) == ("medusa", "vllm"):
            return "Medusa needs vLLM 0.32 or older, which drafts a chain and no tree."
        if self.loses_vocabulary(format):
            return (
                "transformers drafts with the target's whole head, and this drafter was trained on a part of it, "
                "so fewer drafts may be accepted. To avoid that, train with --set drafter.vocab_size=null."
            )
        if format == "gguf":
            return "target.gguf stands for your own GGUF file of the target."
        return None

    def command(self, format: ExportFormat, target: str, drafter: str) -> str:
        """For a POSIX shell."""
        drafts, words = self.drafts, []
        if format == "transformers":
            return _transformers_script(target, drafter, self.kind == "dflash")
        if format == "draftsmith":
            words = ["draftsmith", "generate", "--target", target, "--drafter", drafter, "--prompt", _PROMPT]
        elif format == "gguf":
            words = ["llama-server", "-m", "target.gguf", "-md", f"{drafter}/{GGUF}", "--spec-type", "draft-simple"]
            words += ["--spec-draft-n-max", str(drafts)]
        elif format == "sglang":
            words = ["python", "-m", "sglang.launch_server", "--model-path", target]
            steps = {"num-steps": drafts, "eagle-topk": 1, "num-draft-tokens": drafts + 1}
            shape = {"dflash-block-size": drafts + 1} if self.kind == "dflash" else steps
            for flag, value in ({"algorithm": self.kind.upper(), "draft-model-path": drafter} | shape).items():
                words += [f"--speculative-{flag}", str(value)]
        else:
            # Left to itself, vLLM guesses the method from the folder's name.
            method = "draft_model" if self.kind == "standalone" else self.kind
            config = {"method": method, "model": drafter, "num_speculative_tokens": drafts}
            words = ["vllm", "serve", target, "--speculative-config", json.dumps(config)]
        return shlex.join(words)

    def _obstacle(self, format: ExportFormat) -> str | None:
        if format == "draftsmith":
            return None
        if self.kind not in _FAMILIES[format]:
            return "that engine lacks the family"
        if self.changes_target:
            return "it comes with an adapter for its target"
        if self.kind == "standalone":
            return gguf_obstacle(self.sizes, self.target.tokenizer) if format == "gguf" else None
        sizes, model = self.sizes, self.target.skeleton
        is_block, own_head = self.kind in ("dflash", "dspark"), sizes.train_head
        takes_head = format != "transformers" and (format != "speculators" or sizes.is_reduced)
        obstacles = {
            "the target's head has a bias, and the engine's has none": (
                not own_head and model.get_output_embeddings().bias is not None and format != "transformers"
            ),
            "the target scales its embeddings, and the engine may read them unscaled": (
                is_block and type(model.get_input_embeddings()) is not nn.Embedding and format != "transformers"
            ),
            "the engine would use the target's head in place of its own (drafter.train_head)": (
                is_block and own_head and not takes_head
            ),
            "the engine would use the target's embeddings in place of its own": (
                sizes.own_embeddings and format != "vllm" and (is_block or format == "sglang")
            ),
            "it has windowed or causal layers": (
                format != "speculators" and (sizes.sliding_layers or sizes.causal_layers)
            ),
            "SGLang cannot capture layer 0 (drafter.feature_layers)": format == "sglang" and 0 in sizes.feature_layers,
            "SGLang's EAGLE-3 needs two layers or more (drafter.feature_layers)": (
                format == "sglang" and not is_block and len(set(sizes.feature_layers)) < 2
            ),
            "SGLang lacks norm_before_residual": format == "sglang" and sizes.norm_before_residual,
            "SGLang's EAGLE-3 has no Qwen3 layer": format == "sglang" and sizes.qk_norm,
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def _transformers_script(target: str, drafter: str, is_dflash: bool) -> str:
    loader, option = ("AutoModel", ', speculation_type="dflash"') if is_dflash else ("AutoModelForCausalLM", "")
    return f"""python - <<'END'
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({target!r})
target = transformers.AutoModelForCausalLM.from_pretrained({target!r}, device_map="auto")
drafter = transformers.{loader}.from_pretrained({drafter!r}, dtype=target.dtype).to(target.device)
inputs = tokenizer("The sky is blue because", return_tensors="pt").to(target.device)
output = target.generate(**inputs, assistant_model=drafter{option}, max_new_tokens=64)
print(tokenizer.decode(output[0]))
END"""
