"""Our speculative loop beside transformers' assisted generation, each at its best settings.

    python benchmarks/assisted_generation.py

Both are tuned on prompts of their own, then timed in turn on a built-in evaluation prompt of each category.
Decoding is greedy at batch 1, and the prefill counts.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial

import torch
from harness import heading

from draftsmith.config.recipe import EvalSettings, RuntimeSettings, SamplingParams, TemplateSettings
from draftsmith.engine.engine import Engine, Request
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.speculative_config import PolicySpec, autoregressive_config, speculative_config
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.eval.timing import seconds
from draftsmith.export.loading import load_drafter
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation

Decoder = Callable[[list[int], int], list[int]]

TUNING_PROMPTS = ["Describe how a glacier shapes a valley.", "Write a Python function that reverses a string."]
POLICIES = ["chain:3", "chain:5", "chain:5,confidence=0.3", "chain:11,confidence=0.4", "tree:5", "tree:11"]
# Drafts a round, and the confidence below which drafting stops. (20, 0.4) is transformers' default.
ASSISTANT_SETTINGS = [(2, 0.0), (4, 0.0), (7, 0.0), (7, 0.2), (20, 0.2), (20, 0.4)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--tuning-tokens", type=int, default=32)
    args = parser.parse_args()
    checkpoint = ModelSpec(args.target, choose_hardware(RuntimeSettings()))
    chat, target = ChatTokenizer(checkpoint, TemplateSettings()), LanguageModel.load(checkpoint)
    drafter = load_drafter(args.draft, target)
    heading(checkpoint.hardware, f"{args.draft} drafting for {args.target}")

    def ours(policy: str | None) -> Decoder:
        engine = Engine(target, chat.stop_ids, autoregressive_config(SamplingParams()))
        if policy:
            strategy = speculative_config(PolicySpec.parse(policy), drafter, SamplingParams())
            engine = Engine(target, chat.stop_ids, strategy, drafter)
        return lambda prompt, limit: engine.generate([Request(prompt, limit)])[0].token_ids

    def theirs(setting: tuple[int, float], prompt: list[int], limit: int) -> list[int]:
        drafter.model.generation_config.update(  # `generate` ignores these as arguments
            num_assistant_tokens=setting[0],
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=setting[1],
        )
        ids, assistant = torch.tensor([prompt], device=target.device), drafter.model
        output = target.model.generate(
            ids, attention_mask=torch.ones_like(ids), assistant_model=assistant, do_sample=False, max_new_tokens=limit
        )
        return output[0, len(prompt) :].tolist()

    def race(
        decoders: Mapping[str, Decoder], prompts: list[Conversation], limit: int
    ) -> tuple[dict[str, float], dict[str, list[list[int]]]]:
        spent, replies = dict.fromkeys(decoders, 0.0), {name: [] for name in decoders}

        def decode(name: str, prompt: list[int]) -> None:
            replies[name].append(decoders[name](prompt, limit))

        for prompt in (chat.encode(conversation, first_prompt_messages(conversation)) for conversation in prompts):
            for name in decoders:
                spent[name] += seconds(partial(decode, name, prompt), target.device)[1]
        rates = {name: sum(map(len, replies[name])) / spent[name] for name in decoders}
        print("\n".join(f"  {name:45}{rate:6.2f} tokens a second" for name, rate in rates.items()), flush=True)
        return rates, replies

    finalists = {"Draftsmith, plain": ours(None)}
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
    one_of_each = {prompt.category: prompt for prompt in evaluation_prompts(EvalSettings(), 0)[0]}
    rates, replies = race(finalists, list(one_of_each.values()), args.max_new_tokens)
    plain, assisted, speculative = finalists
    same = sum(a == b for a, b in zip(replies[speculative], replies[assisted], strict=True))
    print(f"Against assisted generation: {rates[speculative] / rates[assisted]:.2f}x")
    print(f"Against our plain loop: {rates[speculative] / rates[plain]:.2f}x")
    print(f"Replies equal to transformers': {same} of {len(one_of_each)}")


if __name__ == "__main__":
    main()
