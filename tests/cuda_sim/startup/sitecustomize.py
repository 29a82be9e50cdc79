"""Python imports this as it starts, so every process under `run` gets the device: launchers and their workers too."""

import os
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
try:
    import cuda_sim

    cuda_sim.install()
except Exception:
    # Python would go on without the device, and every GPU test would be skipped.
    traceback.print_exc()
    os._exit(1)
