"""Keeps transformers from fetching kernels from the Hub and running them, unless the user asks for them.

On a GPU it does so by default. They are code from the Hub, and offline no model would load.
"""

import logging
import os
from typing import Any

from transformers.utils import ENV_VARS_TRUE_VALUES
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

# The quantization methods that run on Hub kernels, each with the config that can dequantize it instead.
_DEQUANTIZERS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config, "fbgemm_fp8": None, "eetq": None}


def config_options() -> dict[str, Any]:
    """Return the keywords that undo a config.json's own choice of attention, which may name a Hub kernel."""
    return {} if _are_allowed() else {"attn_implementation": None}


def quantization_options(name: str, config: Any) -> dict[str, Any]:
    """Return the keywords with which a quantized model loads without a Hub kernel."""
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if _are_allowed() or method not in _DEQUANTIZERS:
        return {}
    dequantizer = _DEQUANTIZERS[method]
    if not dequantizer:
        raise DraftsmithError(f"{name} needs a kernel from the Hub for its {method} weights. Set USE_HUB_KERNELS=1.")
    logger.warning("%s is dequantized from %s. To keep it quantized on a GPU, set USE_HUB_KERNELS=1.", name, method)
    return {"quantization_config": dequantizer(dequantize=True)}


def _are_allowed() -> bool:
    """Asking also sets transformers' own switch, which covers all but attention and quantizers.

    It stays set for the whole process, because some layers fetch their kernel only when they first run.
    """
    return os.environ.setdefault("USE_HUB_KERNELS", "0").upper() in ENV_VARS_TRUE_VALUES
