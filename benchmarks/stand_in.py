"""The whole pipeline on a STAND-IN target, for a GPU machine that has no pretrained model.

    python benchmarks/stand_in.py

It trains a tokenizer and a Llama of about 120M parameters on the installed Python source, then runs a recipe on
that. The figures test the pipeline, and say nothing about real models. `--tiny` runs anywhere.
"""

import argparse
import json
import logging
import random
import sysconfig
import time
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import draftsmith
from draftsmith.config import Runtime
from draftsmith.eval.report import read_report, verdict
from draftsmith.target.hardware import Hardware, choose_hardware

END, PROMPT_CHARACTERS = "<|end|>", 300


def python_source(megabytes: float) -> list[str]:
    folders = {sysconfig.get_path(name) for name in ("stdlib", "purelib")}
    paths = sorted({path for folder in folders for path in Path(folder).rglob("*.py") if path.is_file()})
    random.Random(0).shuffle(paths)
    texts, left = [], megabytes * 1e6
    while paths and left > 0:
        if len(text := paths.pop().read_text(encoding="utf-8", errors="ignore")[:40_000]) > 4 * PROMPT_CHARACTERS:
            texts.append(text)
            left -= len(text)
    return texts


def train_target(texts: list[str], folder: Path, hardware: Hardware, seconds: float, tiny: bool) -> None:
    vocab, width, layers, rows, length = (512, 64, 4, 8, 512) if tiny else (16384, 768, 12, 64, 512)
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts[:2000], vocab, special_tokens=[END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token=END)
    tokens = torch.cat([torch.tensor([*ids, tokenizer.eos_token_id]) for ids in tokenizer(texts).input_ids])
    windows = tokens.to(hardware.device).unfold(0, length, 1)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64}
    config = LlamaConfig(vocab_size=len(tokenizer), **sizes, **heads, tie_word_embeddings=True, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config).to(hardware.device)
    optimizer, began = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True), time.perf_counter()
    while (done := (time.perf_counter() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 1.5e-3 * min(done / 0.05, 1 - done)
        batch = windows[torch.randint(len(windows), (rows,))]
        with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        last = loss.item()  # it also keeps the clock in step with the GPU
    print(f"Stand-in target: {model.num_parameters() / 1e6:.1f}M parameters, last training loss {last:.2f}")
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="eagle3")
    parser.add_argument("--out", type=Path, default=Path("runs/stand-in"))
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("draftsmith").setLevel(logging.INFO)
    texts, reported = python_source(0.5 if args.tiny else 250), 4 if args.tiny else 48
    if not (args.out / "target" / "tokenizer.json").exists():
        train_target(
            texts[reported:], args.out / "target", choose_hardware(Runtime()), 2 if args.tiny else 150, args.tiny
        )
    # The report's prompts come from files that neither the target nor the drafter has read.
    for name, files in (("eval", texts[:reported]), ("corpus", texts[reported:])):
        middles = (text[len(text) // 2 :].partition("\n")[2][:PROMPT_CHARACTERS] for text in files)
        (args.out / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": m}) + "\n" for m in middles if m.strip()))
    overrides = {
        "corpus": {"prompts": str(args.out / "corpus.jsonl"), "rows": 12_000, "shard_rows": 2048, "batch_size": 1024},
        "corpus.temperature": 0.6,
        "corpus.max_new_tokens": 16 if args.tiny else 192,
        "train.batch_rows": 32,
        "train.micro_batch_rows": 32,
        "train.minutes": 0.05 if args.tiny else 1.5,
        "train.save_steps": 10_000,
        "eval": {"prompts": str(args.out / "eval.jsonl"), "max_new_tokens": 8 if args.tiny else 128},
        "eval.candidates": ["chain:3", "tree:16,depth=3", "tree:32,depth=5"],
        "runtime.compile": False,  # graphs alone, for both sides: compiling would take longer than the run
    }
    run = draftsmith.run(args.recipe, target=args.out / "target", out=args.out / args.recipe, overrides=overrides)
    print("On a STAND-IN target:", *read_report(run, verdict), sep="\n")


if __name__ == "__main__":
    main()
