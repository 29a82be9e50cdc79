"""Which quantized checkpoints can be loaded, and with which options."""

import copy
import logging
import re
import warnings
from contextlib import suppress
from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer
from transformers.utils.quantization_config import CompressedTensorsConfig, FineGrainedFP8Config, Mxfp4Config

from draftsmith.errors import DraftsmithError
from draftsmith.models import hub_kernels
from draftsmith.models.model_files import weight_map

logger = logging.getLogger(__name__)

# The methods that run on Hub kernels, each with the config that can dequantize it instead.
_ON_HUB_KERNELS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config, "fbgemm_fp8": None, "eetq": None}


def check_quantization(name: str, config: Any) -> None:
    """Refuse an unknown method, and raise ImportError if the method's package is missing."""
    settings = _settings(config)
    method = settings.get("quant_method")
    # transformers would load the weights without their scales, and only warn. It lists bitsandbytes by precision.
    if method and method not in (*AUTO_QUANTIZER_MAPPING, "bitsandbytes"):
        raise DraftsmithError(
            f"{name} is quantized with {method}, which transformers cannot load. "
            "Give the unquantized model. A drafter that is trained for it also fits the quantized one."
        )
    if method in _ON_HUB_KERNELS:
        if not (_ON_HUB_KERNELS[method] or hub_kernels.are_allowed()):
            raise DraftsmithError(
                f"{name} needs a kernel from the Hub for its {method} weights. Set USE_HUB_KERNELS=1."
            )
    elif method:
        with suppress(RuntimeError, ValueError):  # These concern the device, and a dry run may be on a login node.
            AutoHfQuantizer.from_config(dict(settings)).validate_environment(device_map=None, weights_only=True)


def loading_options(name: str, config: Any) -> dict[str, Any]:
    """Return the keywords for `from_pretrained`."""
    method = _settings(config).get("quant_method")
    if method == "compressed-tensors":  # transformers would do this in a hook on the whole model, which we never call.
        logger.warning("%s is dequantized from compressed-tensors, and its activations are not quantized.", name)
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        return {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    dequantizer = _ON_HUB_KERNELS.get(method or "")
    if not dequantizer or hub_kernels.are_allowed():
        return {}
    logger.warning("%s is dequantized from %s. To keep it quantized on a GPU, set USE_HUB_KERNELS=1.", name, method)
    return {"quantization_config": dequantizer(dequantize=True)}


def is_only_in_layers(name: str, config: Any) -> bool:
    """Return whether a checkpoint is quantized, but its embeddings and LM head have no scales or packed weights."""
    if not _settings(config) or not (tensors := weight_map(name)):
        return False
    return not any(re.search(r"(^|\.)(lm_head|embed_\w+|wte)\.(?!weight$|bias$)", tensor) for tensor in tensors)


def without_quantization(config: Any) -> Any:
    config = copy.deepcopy(config)
    for one in (config, config.get_text_config()):
        vars(one).pop("quantization_config", None)
    return config


def dequantize_bitsandbytes(model: Any, reason: str) -> None:
    if getattr(model, "is_quantized", False) and model.quantization_method == "bitsandbytes":
        logger.warning("%s is dequantized from bitsandbytes, because %s.", model.name_or_path, reason)
        model.dequantize()


def _settings(config: Any) -> dict[str, Any]:
    """A multimodal checkpoint may state them in its text config."""
    stated = [getattr(one, "quantization_config", None) for one in (config, config.get_text_config())]
    return stated[0] or stated[1] or {}
