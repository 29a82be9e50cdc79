"""What the benchmarks share: timing in alternation, and models with random weights."""

import os
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from draftsmith.config.recipe import DrafterSettings
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.families import FAMILIES
from draftsmith.eval.timing import seconds
from draftsmith.models.execution import NO_FALLBACK
from draftsmith.models.hardware import Hardware
from draftsmith.models.language_model import LanguageModel

os.environ[NO_FALLBACK] = "1"  # no figure may come from eager code that stood in after a failure

_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
LLAMA_SHAPES = {
    "8B": (128256, 4096, 14336, 32, 32, 8),
    "1B": (128256, 2048, 8192, 16, 32, 8),
    "tiny": (512, 64, 128, 2, 4, 2),
}


def random_llama(shape: str, hardware: Hardware, dtype: torch.dtype | None = None) -> Any:
    sizes: dict[str, Any] = dict(zip(_FIELDS.split(), LLAMA_SHAPES[shape], strict=True))
    config = LlamaConfig(**sizes, max_position_embeddings=16384, bos_token_id=None, eos_token_id=None)
    with hardware.device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype or hardware.dtype).eval()


def random_drafter(family: str, target: LanguageModel, dtype: torch.dtype, **sizes: Any) -> Any:
    kind, config = FAMILIES[family], target.model.config
    settings = DrafterSettings(**{"vocab_size": 32000} | sizes)
    with target.device:
        drafter = kind(DrafterConfig.resolve(settings, kind.defaults(config.num_hidden_layers), config, None))
    return drafter.bind(target, dtype, is_new=True)


def alternate(
    works: Mapping[str, Callable[[], object]], device: torch.device, repeats: int, warm_ups: int = 3
) -> dict[str, float]:
    """The median seconds of each, taken in turn so that drift hits all alike."""
    rounds = [{name: seconds(work, device)[1] for name, work in works.items()} for _ in range(warm_ups + repeats)]
    return {name: statistics.median(times[name] for times in rounds[warm_ups:]) for name in works}


def heading(hardware: Hardware, subject: str) -> None:
    print(f"{subject}; " + "{device}, {dtype}, {threads} threads, torch {torch}".format(**hardware.describe()))
