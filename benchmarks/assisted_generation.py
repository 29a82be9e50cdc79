"""Times our speculative decoding beside transformers' assisted generation, each at its best settings.

    python benchmarks/assisted_generation.py

Both are tuned on prompts of their own, then timed in turn on a built-in evaluation prompt of each category.
Decoding is greedy at batch 1, and the prefill counts.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial

import torch
from common.engines import SMOLLM2_135M, PretrainedTarget
from common.figures import print_heading

from draftsmith.engine.request import Request
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.export.loading import load_drafter
from draftsmith.prompts import Conversation
from draftsmith.utils.timer import Timer

Decoder = Callable[[list[int], int], list[int]]

TUNING_PROMPTS = ["Describe how a glacier shapes a valley.", "Write a Python function that reverses a string."]
POLICIES = ["chain:3", "chain:5", "chain:5,confidence=0.3", "chain:11,confidence=0.4", "tree:5", "tree:11"]
# Drafts a round, and the confidence below which drafting stops. (20, 0.4) is transformers' default.
ASSISTANT_SETTINGS = [(2, 0.0), (4, 0.0), (7, 0.0), (7, 0.2), (20, 0.2), (20, 0.4)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=SMOLLM2_135M)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--tuning-tokens", type=int, default=32)
    args = parser.parse_args()
    target = PretrainedTarget(args.target)
    drafter = load_drafter(args.draft, target.model)
    print_heading(target.hardware, f"{args.draft} drafting for {args.target}")

    def ours(policy: str | None) -> Decoder:
        engine = target.engine(drafter, policy) if policy else target.engine()
        return lambda prompt, limit: engine.generate([Request(prompt, limit)])[0].token_ids

    def theirs(setting: tuple[int, float], prompt: list[int], limit: int) -> list[int]:
        num_tokens, threshold = setting
        drafter.model.generation_config.update(  # `generate` ignores these as arguments
            num_assistant_tokens=num_tokens,
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=threshold,
        )
        ids = torch.tensor([prompt], device=target.model.device)
        options = {"assistant_model": drafter.model, "do_sample": False, "max_new_tokens": limit}
        output = target.model.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return output[0, len(prompt) :].tolist()

    def race(
        decoders: Mapping[str, Decoder], prompts: list[Conversation], limit: int
    ) -> tuple[dict[str, float], dict[str, list[list[int]]]]:
        timers = {name: Timer(target.model.device) for name in decoders}
        responses = {name: [] for name in decoders}
        for prompt in map(target.encode, prompts):
            for name, decoder in decoders.items():
                with timers[name]:
                    responses[name].append(decoder(prompt, limit))
        rates = {name: sum(map(len, responses[name])) / timers[name].seconds for name in decoders}
        print("\n".join(f"  {name:45}{rate:6.2f} tokens a second" for name, rate in rates.items()), flush=True)
        return rates, responses

    finalists = {"Draftsmith, no drafter": ours(None)}
    for decoder in (ours(POLICIES[0]), partial(theirs, ASSISTANT_SETTINGS[0])):  # warm-up
        decoder([1, 2, 3], 2)
    print("Tuning")
    tuning = [Conversation([{"role": "user", "content": text}]) for text in TUNING_PROMPTS]
    for candidates in (
        {f"transformers, assisted {setting}": partial(theirs, setting) for setting in ASSISTANT_SETTINGS},
        {f"Draftsmith, {policy}": ours(policy) for policy in POLICIES},
    ):
        rates, _ = race(candidates, tuning, args.tuning_tokens)
        winner = max(rates, key=rates.__getitem__)
        finalists[winner] = candidates[winner]

    print("Timed")
    one_of_each = {prompt.category: prompt for prompt in evaluation_prompts()}
    rates, responses = race(finalists, list(one_of_each.values()), args.max_new_tokens)
    baseline, assisted, speculative = finalists
    same = sum(a == b for a, b in zip(responses[speculative], responses[assisted], strict=True))
    print(f"Against assisted generation: {rates[speculative] / rates[assisted]:.2f}x")
    print(f"Against our engine without a drafter: {rates[speculative] / rates[baseline]:.2f}x")
    print(f"Responses equal to transformers': {same} of {len(one_of_each)}")


if __name__ == "__main__":
    main()
