"""The POSIX shell commands that start each engine with an export."""

import itertools
import json
import shlex
from pathlib import Path
from typing import NamedTuple

from draftsmith.config.recipe import ExportFormat
from draftsmith.export.converter import Converter
from draftsmith.export.gguf import GGUF_FILE

SGLANG_SCHEDULE_FILE = "adaptive.json"

_TRANSFORMERS_SCRIPT = """python - <<'END'
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({target!r})
target = transformers.AutoModelForCausalLM.from_pretrained({target!r}, device_map="auto")
drafter = transformers.{auto}.from_pretrained({drafter!r}, dtype=target.dtype).to(target.device)
inputs = tokenizer("The sky is blue because", return_tensors="pt").to(target.device)
output = target.generate(**inputs, {arguments}, max_new_tokens=64)
print(tokenizer.decode(output[0]))
END"""
_OPENVINO_LAYERS_SCRIPT = """import openvino
model = openvino.Core().read_model("drafter-ov/openvino_model.xml", config={{"ENABLE_MMAP": False}})
model.set_rt_info({layers!r}, "hidden_layers_list")
openvino.save_model(model, "drafter-ov/openvino_model.xml", compress_to_fp16=False)
"""
# The default scheduler has prefix caching on, with which DFlash does not start.
_OPENVINO_SCRIPT = """python - <<'END'
{preparation}import openvino_genai as genai
drafter = genai.draft_model("drafter-ov", "CPU")
pipeline = genai.LLMPipeline("target-ov", "CPU", draft_model=drafter, scheduler_config=genai.SchedulerConfig())
print(pipeline.generate("Why is the sky blue?", num_assistant_tokens={length}, do_sample=False, max_new_tokens=64))
END"""


class Serving(NamedTuple):
    converter: Converter
    lengths: dict[int, int]  # the chain's length from each batch size on, where 0 is no drafting
    openvino_layers: list[int] | None
    sglang_window: int | None = None

    @property
    def length(self) -> int:
        """An engine without a schedule drafts this many tokens at every batch size."""
        return next(filter(None, self.lengths.values()))

    def has_schedule(self, format: ExportFormat) -> bool:
        is_adaptive = format == "sglang" and self.converter.sglang_algorithm == "EAGLE3"
        is_dynamic = format in ("vllm", "speculators") and not self.converter.needs_old_vllm
        return len(self.lengths) > 1 and (is_adaptive or is_dynamic)

    def needs_local_files(self, format: ExportFormat) -> bool:
        return format == "gguf" or (format == "sglang" and self.has_schedule(format))

    def write_schedule(self, format: ExportFormat, folder: Path) -> None:
        if format == "sglang" and self.has_schedule(format):
            schedule = {start: {"candidate_steps": [length]} for start, length in self.lengths.items()}
            (folder / SGLANG_SCHEDULE_FILE).write_text(json.dumps(schedule, indent=2) + "\n")

    def command(self, format: ExportFormat, target: str, drafter: str) -> str:
        match format:
            case "draftsmith":
                words = ["draftsmith", "generate", "--target", target, "--drafter", drafter]
                return shlex.join([*words, "--prompt", "Why is the sky blue?"])
            case "vllm" | "speculators":
                return self._vllm(target, drafter)
            case "sglang":
                return self._sglang(target, drafter)
            case "gguf":
                return self._llama_cpp(target, drafter)
            case "openvino":
                return self._openvino(target, drafter)
            case "transformers":
                return self._transformers(target, drafter)

    def _vllm(self, target: str, drafter: str) -> str:
        # Without `method`, vLLM guesses it from the folder's name.
        config = {"method": self.converter.vllm_method, "model": drafter, "num_speculative_tokens": self.length}
        if self.converter.replaces_target:
            target = str(config.pop("model"))
        if self.has_schedule("vllm"):
            config["num_speculative_tokens"] = max(self.lengths.values())
            # The ranges are inclusive, and the last one's length holds for all larger batches.
            ranges = itertools.pairwise([*self.lengths, max(self.lengths) + 1])
            config["num_speculative_tokens_per_batch_size"] = [
                [low, high - 1, self.lengths[low]] for low, high in ranges
            ]
        return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(config)])

    def _sglang(self, target: str, drafter: str) -> str:
        replaces_target = self.converter.replaces_target
        words = ["python", "-m", "sglang.launch_server", "--model-path", drafter if replaces_target else target]
        words += ["--speculative-algorithm", self.converter.sglang_algorithm]
        if not replaces_target:
            words += ["--speculative-draft-model-path", drafter]
        words += self.converter.sglang_flags(self.length).split()
        if self.sglang_window:
            words += ["--speculative-draft-window-size", str(self.sglang_window)]
        if self.has_schedule("sglang"):
            words += ["--speculative-adaptive", "--speculative-adaptive-config", f"{drafter}/{SGLANG_SCHEDULE_FILE}"]
        return shlex.join(words)

    def _llama_cpp(self, target: str, drafter: str) -> str:
        commands = []
        file = f"{drafter}/{GGUF_FILE}"
        if self.converter.drafter_class.needs_hidden_states:
            file = "drafter.gguf"
            if "/" in target and not Path(target).is_dir():  # the converter reads its config and tokenizer
                commands.append(["hf", "download", target, "--exclude", "*.safetensors", "--local-dir", "target"])
                target = "target"
            commands.append(
                ["python", "convert_hf_to_gguf.py", drafter, "--target-model-dir", target, "--outfile", file]
            )
        words = ["llama-server", "-m", "target.gguf", "-md", file, "--spec-type", self.converter.llama_cpp_type]
        # Older builds cut a chain short wherever the drafter is unsure.
        commands.append([*words, "--spec-draft-n-max", str(self.length), "--spec-draft-p-min", "0"])
        return "\n".join(map(shlex.join, commands))

    def _openvino(self, target: str, drafter: str) -> str:
        convert = shlex.split("optimum-cli export openvino --task text-generation-with-past --weight-format fp16")
        # The converter loads its own class for such a drafter as if it were the folder's code.
        trust = ["--trust-remote-code"] if self.converter.drafter_class.needs_hidden_states else []
        commands = [[*convert, "-m", target, "target-ov"], [*convert, *trust, "-m", drafter, "drafter-ov"]]
        preparation = ""
        if self.openvino_layers:
            preparation = _OPENVINO_LAYERS_SCRIPT.format(layers=" ".join(map(str, self.openvino_layers)))
        return "\n".join(
            [*map(shlex.join, commands), _OPENVINO_SCRIPT.format(preparation=preparation, length=self.length)]
        )

    def _transformers(self, target: str, drafter: str) -> str:
        arguments = "assistant_model=drafter"
        if self.converter.transformers_speculation_type:
            arguments += f', speculation_type="{self.converter.transformers_speculation_type}"'
        auto_class = self.converter.transformers_class
        return _TRANSFORMERS_SCRIPT.format(target=target, drafter=drafter, auto=auto_class, arguments=arguments)
