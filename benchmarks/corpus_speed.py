"""Corpus writing beside transformers' batched `generate`, each at its best batch size and dtype.

    python benchmarks/corpus_speed.py --prompts prompts.jsonl

Both sample the same prompts at temperature 1, to the stop token or the limit. transformers gets its prompts
sorted by length, for the least padding. Only reply tokens count, and model loading does not.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from harness import heading

from draftsmith.config.recipe import Recipe, RuntimeSettings, TemplateSettings
from draftsmith.corpus.builder import CorpusBuilder
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware, has_native_bfloat16
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import PromptSource, select_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", required=True, help="of one turn each")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[24, 48, 96])
    args = parser.parse_args()
    prompts = select_prompts([PromptSource(path=args.prompts)], args.rows, seed=0)

    def ours(target: LanguageModel, batch_size: int) -> int:
        corpus = {"rows": args.rows, "max_new_tokens": args.max_new_tokens, "batch_size": batch_size}
        recipe = Recipe.model_validate({"name": "benchmark", "target": args.target, "corpus": corpus})
        with tempfile.TemporaryDirectory() as folder:
            build = CorpusBuilder(Path(folder), recipe, checkpoint, chat, prompts, ())
            build.run(lambda: target)
        return build.manifest.counts["reply_tokens"]

    def theirs(target: LanguageModel, batch_size: int) -> int:
        torch.manual_seed(0)
        ids, total = sorted((chat.encode(prompt, first_prompt_messages(prompt)) for prompt in prompts), key=len), 0
        stops = torch.tensor(sorted(chat.stop_ids), device=target.device)
        for first in range(0, len(ids), batch_size):
            batch = checkpoint.tokenizer.pad(
                {"input_ids": ids[first : first + batch_size]}, padding_side="left", return_tensors="pt"
            ).to(target.device)
            output = target.model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=args.max_new_tokens)
            ended = torch.isin(output[:, batch["input_ids"].shape[1] :], stops)
            total += int((ended.cumsum(1) - ended.long() == 0).sum())
        return total

    # Emulated bfloat16 is several times slower than float32, for either of them.
    dtypes = ["float32", "bfloat16"] if has_native_bfloat16(choose_hardware(RuntimeSettings()).device) else ["float32"]
    best = {"Draftsmith": 0.0, "transformers": 0.0}
    for dtype in dtypes:
        checkpoint = ModelSpec(args.target, choose_hardware(RuntimeSettings.model_validate({"dtype": dtype})))
        chat, target = ChatTokenizer(checkpoint, TemplateSettings()), LanguageModel.load(checkpoint)
        heading(checkpoint.hardware, f"{args.target}, {len(prompts)} prompts")
        for batch_size in args.batch_sizes:
            for name, write in (("Draftsmith", ours), ("transformers", theirs)):
                began = time.perf_counter()
                tokens = write(target, batch_size)
                rate = tokens / (time.perf_counter() - began)
                best[name] = max(best[name], rate)
                print(f"{name:13} batch {batch_size:4}: {tokens:,} reply tokens, {rate:.0f} a second", flush=True)
    print(f"Best against best: {best['Draftsmith'] / best['transformers']:.2f}x")


if __name__ == "__main__":
    main()
