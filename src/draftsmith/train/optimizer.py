"""AdamW, with Muon's update (Jordan et al., 2024) for the hidden matrices if a recipe asks for it.

torch's own Muon always works in bfloat16, which many CPUs emulate, and it takes no vectors or embeddings.
"""

from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.config.recipe import TrainSettings
from draftsmith.models.hardware import has_native_bfloat16

_ADAPTER_RATE = 0.25  # Medusa-2 trains the heads four times as fast as the target
_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NOT_HIDDEN = ("lm_head", "embed_out", "markov", "acceptance_head", "lora_")


class Optimizer(torch.optim.AdamW):
    def __init__(self, drafter: nn.Module, settings: TrainSettings) -> None:
        linears = {f"{name}.weight" for name, module in drafter.named_modules() if isinstance(module, nn.Linear)}
        groups: dict[tuple[float, float, bool], list[Tensor]] = {}
        for name, weight in drafter.named_parameters():
            if weight.requires_grad:
                rate = settings.learning_rate * (_ADAPTER_RATE if name.startswith("tuned_target") else 1)
                is_hidden = name in linears and not any(part in name for part in _NOT_HIDDEN)
                key = rate, settings.weight_decay if weight.ndim > 1 else 0, is_hidden and settings.optimizer == "muon"
                groups.setdefault(key, []).append(weight)
        listed = [
            {"params": v, "lr": lr, "weight_decay": decay, "muon": muon} for (lr, decay, muon), v in groups.items()
        ]
        super().__init__(listed, betas=(0.9, 0.95), fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group["muon"] else ():
                if weight.grad is not None:
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    self.state[weight].setdefault("step", torch.zeros(()))  # AdamW looks for it on loading
                    update = _orthogonalised(weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM))
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    # Scaled to the size of AdamW's updates (arXiv 2502.16982), so one learning rate serves both.
                    weight.add_(update, alpha=-group["lr"] * 0.2 * max(weight.shape) ** 0.5)
                    weight.grad = None  # so AdamW passes over it
        return super().step(closure)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Brings every singular value near 1."""
    is_tall = len(matrix) > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-12)
    x = x.bfloat16() if has_native_bfloat16(x.device) else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
