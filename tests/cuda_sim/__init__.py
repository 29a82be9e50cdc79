"""A simulated H100 for a CPU build of torch, so that the GPU code paths run unchanged where there is no GPU.

    tests/cuda_sim/run COMMAND...

Tensors carry the real CUDA dispatch key over host memory. Each kernel checks its arguments by CUDA's rules, and then
runs the CPU's kernel. It cannot show real kernels and their rounding, Triton, streams, NCCL, a second GPU, or any time.
"""

import ctypes
import sys
from pathlib import Path


def install():
    assert "torch" not in sys.modules, "torch looks for its CUDA hooks only once, so they must be there first"
    ctypes.CDLL(str(Path(sys.prefix, "libcuda_sim.so")), ctypes.RTLD_GLOBAL)

    from cuda_sim import kernels, runtime

    kernels.register()
    runtime.patch_torch()
