"""Most processors need torchvision, which `make test-images` installs apart from the environment."""

import torch

if not torch.version.cuda:
    # PyPI's torchvision is built for a CUDA torch. Its transforms work without its compiled operators, but its
    # import fails unless these two are declared.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor")
