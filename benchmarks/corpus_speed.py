"""Times writing a corpus beside transformers' batched `generate`, each at its best batch size and dtype.

    python benchmarks/corpus_speed.py --prompts prompts.jsonl

Both sample the same prompts at temperature 1, to the stop token or the limit. transformers gets its prompts
sorted by length, for the least padding. Only response tokens count, and model loading does not.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from common.engines import SMOLLM2_135M, PretrainedTarget
from common.figures import print_heading

from draftsmith.config.recipe import Recipe, RuntimeSettings
from draftsmith.corpus.builder import CorpusBuilder
from draftsmith.models.hardware import choose_hardware, has_native_bfloat16
from draftsmith.prompts import PromptSource, select_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", required=True, help="of one turn each")
    parser.add_argument("--target", default=SMOLLM2_135M)
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[24, 48, 96])
    args = parser.parse_args()
    prompts = select_prompts([PromptSource(path=args.prompts)], args.rows, seed=0)

    def ours(target: PretrainedTarget, batch_size: int) -> int:
        corpus = {"rows": args.rows, "max_new_tokens": args.max_new_tokens, "batch_size": batch_size}
        recipe = Recipe.model_validate({"name": "benchmark", "target": args.target, "corpus": corpus})
        with tempfile.TemporaryDirectory() as folder:
            builder = CorpusBuilder(Path(folder), recipe, target.spec, target.chat, prompts, ())
            builder.run(lambda: target.model)
        return builder.manifest.counts["reply_tokens"]

    def theirs(target: PretrainedTarget, batch_size: int) -> int:
        torch.manual_seed(0)
        ids = sorted(map(target.encode, prompts), key=len)
        total = 0
        stops = torch.tensor(sorted(target.chat.stop_ids), device=target.model.device)
        for first in range(0, len(ids), batch_size):
            batch = target.spec.tokenizer.pad(
                {"input_ids": ids[first : first + batch_size]}, padding_side="left", return_tensors="pt"
            ).to(target.model.device)
            output = target.model.model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=args.max_new_tokens)
            ended = torch.isin(output[:, batch["input_ids"].shape[1] :], stops)
            total += int((ended.cumsum(1) - ended.long() == 0).sum())
        return total

    # Emulated bfloat16 is several times slower than float32, for either of them.
    dtypes = ["float32", "bfloat16"] if has_native_bfloat16(choose_hardware(RuntimeSettings()).device) else ["float32"]
    best = {"Draftsmith": 0.0, "transformers": 0.0}
    for dtype in dtypes:
        target = PretrainedTarget(args.target, dtype=dtype)
        print_heading(target.hardware, f"{args.target}, {len(prompts)} prompts")
        for batch_size in args.batch_sizes:
            for name, write in (("Draftsmith", ours), ("transformers", theirs)):
                began = time.perf_counter()
                tokens = write(target, batch_size)
                rate = tokens / (time.perf_counter() - began)
                best[name] = max(best[name], rate)
                print(f"{name:13} batch {batch_size:4}: {tokens:,} response tokens, {rate:.0f} a second", flush=True)
    print(f"Best against best: {best['Draftsmith'] / best['transformers']:.2f}x")


if __name__ == "__main__":
    main()
