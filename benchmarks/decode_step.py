"""A decoding round at Llama-8B shape, against the roofline and transformers. Random weights; for a GPU.

    python benchmarks/decode_step.py

The roofline is the bytes of the weights that a step reads, over the measured copy bandwidth. The tree's drafter
is a table, so that round is verification, tree building and cache compaction. `--shape tiny` runs anywhere.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import torch
from harness import LLAMA_SHAPES, alternate, heading, random_llama

from draftsmith.config import Runtime, Sampling
from draftsmith.decode.engine import Engine, Request
from draftsmith.decode.strategy import PolicySpec, choose_strategy, plain_strategy
from draftsmith.drafters.base import Context, Drafter, Guesses, Room, Session
from draftsmith.drafters.tree import Tree
from draftsmith.target.hardware import choose_hardware, free_memory
from draftsmith.target.model import LanguageModel

ROUNDS = 40
TREE = "fixed:3x4x4"  # 63 drafts and the root


class FreeDrafter(Drafter, Session):
    family = "free"

    def session(self, room: Room) -> Session:
        return self

    def guess(self, context: Context, tree: Tree, width: int, depth: int | None) -> Guesses:
        tokens = torch.arange(4, device=tree.tokens.device).expand(len(tree.tokens), width, -1)
        return Guesses(-tokens.float(), tokens)


def one_round(
    target: LanguageModel, rows: int, context: int, policy: str | None = None, drafter: Drafter | None = None
) -> Callable[[], object]:
    """Prefills, and gives a function that decodes one more round, the host's work included."""
    drafter = drafter or (FreeDrafter() if policy else None)
    strategy = plain_strategy(Sampling())
    if drafter and policy:
        strategy = choose_strategy(PolicySpec.parse(policy), drafter, Sampling())
    prompts = torch.randint(target.vocab_size, (rows, context)).tolist()
    engine = Engine(target, (), strategy, drafter, rows)
    stream = engine.stream([Request(prompt, 5 * ROUNDS) for prompt in prompts])

    def advance() -> None:
        if len({reply.index for reply in itertools.islice(stream, rows)}) < rows or engine.was_short_of_memory:
            raise MemoryError

    advance()
    return advance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=LLAMA_SHAPES, default="8B")
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 8192])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    args = parser.parse_args()
    hardware = choose_hardware(Runtime())
    device, stock = hardware.device, random_llama(args.shape, hardware)
    target = LanguageModel(stock, hardware)
    heading(hardware, f"Llama {args.shape} shape, random weights")

    source = torch.ones(2**30 if device.type == "cuda" else 2**26, dtype=torch.uint8, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    bandwidth = 2 * source.nbytes / alternate({"copy": copy}, device, 20)["copy"]
    roofline = (sum(p.nbytes for p in stock.parameters()) - stock.get_input_embeddings().weight.nbytes) / bandwidth
    print(f"Copy bandwidth {bandwidth / 1e9:.0f} GB/s; roofline {roofline * 1e3:.2f} ms")

    print("| Context | Batch | Plain step, ms | Share of roofline | Tree of 64, ms | In plain steps |")
    print("|---|---|---|---|---|---|")
    for context, rows in itertools.product(args.contexts, args.batch_sizes):
        # Where two caches do not fit, the two kinds of round are timed one after the other.
        together = 3 * rows * (context + 512) * target.cache_bytes_per_token < 0.7 * free_memory(device)
        times = {}
        try:
            for policies in [(None, TREE)] if together else [(None,), (TREE,)]:
                times |= alternate({str(p): one_round(target, rows, context, p) for p in policies}, device, ROUNDS)
        except (MemoryError, torch.OutOfMemoryError):
            print(f"| {context} | {rows} | does not fit | | | |")
            continue
        plain, tree = times["None"], times[TREE]
        figures = f"{plain * 1e3:.2f} | {roofline / plain:.0%} | {tree * 1e3:.2f} | {tree / plain:.2f}"
        print(f"| {context} | {rows} | {figures} |", flush=True)

    prompt = torch.randint(target.vocab_size, (1, args.contexts[0]), device=device)
    # With a static cache, `generate` compiles the step and captures it in a CUDA graph.
    for name, options in (("eager", {}), ("static cache, compiled on a GPU", {"cache_implementation": "static"})):
        generate = partial(stock.generate, prompt, do_sample=False, **options)
        times = alternate({str(n): partial(generate, max_new_tokens=n) for n in (2 + ROUNDS, 2)}, device, 3)
        step = (times[str(2 + ROUNDS)] - times["2"]) / ROUNDS
        print(f"transformers, {name}: {step * 1e3:.2f} ms a step at batch 1, {roofline / step:.0%} of roofline")


if __name__ == "__main__":
    main()
