"""What a whole round costs with each family's drafter, in plain steps, at Llama-8B shape. Random weights; for a GPU.

    python benchmarks/drafter_round.py

A round is drafting, verification, cache compaction and the host's work. `--shape tiny` runs anywhere.
"""

import argparse

from decode_step import ROUNDS, one_round
from harness import LLAMA_SHAPES, alternate, heading, random_drafter, random_llama

from draftsmith.config import Runtime
from draftsmith.eval.tree_search import as_spec, best_tree
from draftsmith.target.hardware import choose_hardware
from draftsmith.target.model import LanguageModel

# A searched tree of 63 drafts and the root, for heads whose ranks are right about as often as Medusa's paper finds.
SEARCHED = str(
    as_spec(best_tree([[first * 0.45**rank for rank in range(10)] for first in (0.5, 0.35, 0.25, 0.2)], 63), {})
)
CASES = {
    "Medusa, a tree of 64": ("medusa", {"depth": 4}, SEARCHED),
    "Hydra, a tree of 64": ("hydra", {"depth": 4}, SEARCHED),
    "Hydra++, a tree of 64": ("hydra", {"depth": 4, "layers": 4, "prefix_attention": True}, SEARCHED),
    "EAGLE-3, depth 5 and 48 nodes": ("eagle3", {}, "tree:48,depth=5"),
    "DFlash, a block of 16": ("dflash", {}, "chain:15"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=LLAMA_SHAPES, default="8B")
    parser.add_argument("--context", type=int, default=512)
    args = parser.parse_args()
    hardware = choose_hardware(Runtime())
    target = LanguageModel(random_llama(args.shape, hardware), hardware)
    heading(hardware, f"Llama {args.shape} shape, random weights, a draft vocabulary of up to 32,000, batch 1")
    print("| Drafter | Round, ms | Plain step, ms | In plain steps |\n|---|---|---|---|")
    for name, (family, sizes, policy) in CASES.items():
        drafter = random_drafter(family, target, hardware.dtype, **sizes).freeze()
        rounds = {
            "round": one_round(target, 1, args.context, policy, drafter),
            "plain": one_round(target, 1, args.context),
        }
        ours, plain = alternate(rounds, hardware.device, ROUNDS).values()
        print(f"| {name} | {ours * 1e3:.2f} | {plain * 1e3:.2f} | {ours / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
