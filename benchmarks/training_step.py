"""The KL loss against its own matmuls, and a whole distillation step beside TRL's. Random weights; for a GPU.

    python benchmarks/training_step.py

The draft has Llama-1B's shape and the target Llama-8B's. `--tiny` runs anywhere. TRL's steps are the loss
functions of its GKDTrainer (whole logits) and DistillationTrainer (chunked), on the same models and optimizer.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from harness import alternate, heading, random_llama
from trl.experimental.gkd import GKDTrainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from draftsmith.config import Runtime, TrainSettings
from draftsmith.drafters.standalone import Standalone
from draftsmith.target.hardware import choose_hardware
from draftsmith.target.head import Head
from draftsmith.target.model import LanguageModel
from draftsmith.train.distillation import Distillation
from draftsmith.train.loss import States, distillation_loss
from draftsmith.train.objectives import forward_kl


def report(works: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    times = alternate(works, device, repeats=8)
    for name, work in works.items():
        memory = "memory not measured"
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            work()
            memory = f"{(torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB beyond its inputs"
        print(f"  {name:34}{times[name] * 1e3:8.1f} ms, {memory}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    hardware = choose_hardware(Runtime())
    device, dtype = hardware.device, hardware.dtype
    target = LanguageModel(random_llama("tiny" if args.tiny else "8B", hardware), hardware)
    stock = random_llama("tiny" if args.tiny else "1B", hardware, torch.float32).train()
    tokens = 256 if args.tiny else 8192
    heading(hardware, f"Random weights, vocabulary {target.vocab_size:,}")

    weight, teacher_weight = stock.lm_head.weight.detach().to(dtype), target.head.weight
    hidden, teacher_hidden = (
        torch.randn(tokens, w.shape[1], device=device, dtype=dtype) for w in (weight, teacher_weight)
    )
    hidden.requires_grad_()
    labels = torch.zeros(tokens, dtype=torch.long, device=device)
    autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def loss() -> None:
        """As in training: a float32 head under autocast, whose gradient counts towards the memory."""
        student, teacher = States(hidden, Head(stock.lm_head.weight)), States(teacher_hidden, target.head)
        with autocast():
            total, _ = distillation_loss(student, teacher, labels, forward_kl)
        torch.autograd.grad(total, (hidden, stock.lm_head.weight))

    @torch.no_grad()
    def matmuls() -> object:
        logits, _ = hidden @ weight.T, teacher_hidden @ teacher_weight.T
        return logits @ weight, logits.T @ hidden

    print(f"Forward KL with its gradient, {tokens:,} tokens")
    ours, bare = report({"chunked loss": loss, "its four matmuls, unchunked": matmuls}, device).values()
    print(f"  {ours / bare:.2f} times its matmuls")

    # A quarter of the tokens, so that whole logits fit beside both models.
    ids = torch.randint(target.vocab_size, (2, tokens // 8), device=device)
    replies = torch.ones_like(ids, dtype=torch.bool)
    distillation = Distillation(Standalone(LanguageModel(stock, hardware, frozen=False)), target, TrainSettings())
    optimizer = torch.optim.AdamW(stock.parameters(), lr=1e-6, fused=True)

    def trls_whole_loss() -> torch.Tensor:
        with torch.no_grad():
            lesson = target.model(ids, use_cache=False).logits[:, :-1]
        logits = stock(ids, use_cache=False).logits[:, :-1]
        return GKDTrainer.generalized_jsd_loss(logits, lesson, ids[:, 1:], beta=0.0)

    def trls_chunked_loss() -> torch.Tensor:
        with torch.no_grad():
            lesson = target.model.model(ids, use_cache=False).last_hidden_state[:, :-1]
        states = stock.model(ids, use_cache=False).last_hidden_state[:, :-1]
        return _chunked_divergence_loss(states, lesson, stock.lm_head.weight, teacher_weight, replies[:, 1:], 0.0)[0]

    def step(loss: Callable[[], torch.Tensor]) -> None:
        with autocast():
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    print(f"A whole step (both models, loss, backward, AdamW), {ids.numel():,} tokens")
    losses = {
        "Draftsmith": lambda: distillation(tokens=ids, reply_mask=replies, seeds=ids[:, 0]) / ids.numel(),
        "TRL, whole logits": trls_whole_loss,
        "TRL, chunked": trls_chunked_loss,
    }
    ours, *theirs = report({name: partial(step, loss) for name, loss in losses.items()}, device).values()
    print(f"  {min(theirs) / ours:.2f} times as fast as TRL's faster step")


if __name__ == "__main__":
    main()
