"""EAGLE-3's training step at Llama-8B shape, against the measured matmul rate. Random weights; for a GPU.

    python benchmarks/eagle3_training.py

A step is the target's forward, seven unrolled steps, the loss, backward and AdamW. Only the FLOPs that the method
needs are counted: nothing recomputed, and half of each causal attention. `--shape tiny` runs anywhere.
"""

import argparse
from functools import partial

import torch
from harness import LLAMA_SHAPES, alternate, heading, random_drafter, random_llama

from draftsmith.config import Runtime, TrainSettings
from draftsmith.drafters.eagle3 import Eagle3
from draftsmith.formats.corpus import Row
from draftsmith.target.hardware import choose_hardware
from draftsmith.target.model import LanguageModel
from draftsmith.train.batches import collate
from draftsmith.train.distillation import Distillation
from draftsmith.train.optimizer import Optimizer


def flops_per_token(target: LanguageModel, drafter: Eagle3, length: int) -> float:
    """A weight costs 2 forward, and 4 more backward."""

    def size(module: torch.nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    sizes, layers = drafter.sizes, target.model.model.layers
    attention, head = 2 * length * sizes.attention_heads * sizes.head_width, sizes.vocab_size * sizes.width
    teaching = 2 * size(layers) + len(layers) * attention + 2 * head
    step = 6 * size(drafter.midlayer) + 3 * attention + (6 if sizes.train_head else 4) * head
    return teaching + 6 * size(drafter.fc) + sizes.depth * step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=LLAMA_SHAPES, default="8B")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192, 16384])
    parser.add_argument("--step-tokens", type=int, default=8192, help="shorter rows are batched up to this")
    args = parser.parse_args()
    hardware = choose_hardware(Runtime())
    device, target = hardware.device, LanguageModel(random_llama(args.shape, hardware), hardware)
    drafter = random_drafter("eagle3", target, torch.float32)
    drafter.checkpoint_activations()
    task, optimizer = Distillation(drafter, target, TrainSettings()), Optimizer(drafter, TrainSettings())
    side = 8192 if device.type == "cuda" else 512
    matrix = torch.randn(side, side, device=device, dtype=hardware.dtype)
    rate = 2 * side**3 / alternate({"matmul": partial(torch.mm, matrix, matrix)}, device, 20)["matmul"]
    heading(hardware, f"Llama {args.shape} shape, random weights; matmuls run at {rate / 1e12:.2f} TFLOP/s")

    def step(batch: dict[str, torch.Tensor]) -> None:
        with task.autocast():
            loss = task(**batch) / batch["tokens"].numel()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    print("| Length | Rows | Step, s | Share of the matmul rate | Peak memory, GiB |\n|---|---|---|---|---|")
    for length in args.lengths:
        ids = torch.randint(drafter.sizes.vocab_size, (max(1, args.step_tokens // length), length))
        batch = {k: v.to(device) for k, v in collate([Row(row, [True] * length) for row in ids.tolist()]).items()}
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        elapsed = alternate({"step": partial(step, batch)}, device, 5)["step"]
        share = flops_per_token(target, drafter, length) * ids.numel() / elapsed / rate
        peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if device.type == "cuda" else "not measured"
        print(f"| {length} | {len(ids)} | {elapsed:.3f} | {share:.0%} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
