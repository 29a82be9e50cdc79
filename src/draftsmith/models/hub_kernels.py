"""Keeps transformers from fetching kernels from the Hub and running them, unless the user asks for them.

On a GPU it does so by default. They are code from the Hub, and offline no model would load.
"""

import os
from typing import Any

from transformers.utils import ENV_VARS_TRUE_VALUES


def config_options() -> dict[str, Any]:
    """Return the keywords that undo a config.json's own choice of attention, which may name a Hub kernel."""
    return {} if are_allowed() else {"attn_implementation": None}


def are_allowed() -> bool:
    """Asking also sets transformers' own switch, which covers all but attention and quantizers.

    It stays set for the whole process, because some layers fetch their kernel only when they first run.
    """
    return os.environ.setdefault("USE_HUB_KERNELS", "0").upper() in ENV_VARS_TRUE_VALUES
