"""Import this before torchvision.

PyPI's torchvision is built for a CUDA torch. Its transforms work without its compiled operators, but its import fails
unless these two are declared.
"""

import torch

if not torch.version.cuda:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor")
