"""A stand-in target and draft, trained for some seconds on the installed Python source.

Figures on them test the pipeline, and say nothing about real models.
"""

import json
import random
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, PreTrainedTokenizerFast

from draftsmith.models.hardware import Hardware
from gpu.results import Figure
from gpu.sizes import Sizes

_END = "<|end|>"
_HEAD_DIM = 128  # as in real targets, since a GPU chooses its attention kernel by it


def train_stand_ins(hardware: Hardware, sizes: Sizes, scratch: Path) -> Iterator[Figure]:
    """Write target/, draft/, corpus.jsonl and eval.jsonl. No model reads the files that the last one comes from."""
    texts = _python_source(300_000 if sizes.is_tiny else 40_000_000)
    reported = 2 if sizes.is_tiny else 24
    for name, files in (("eval", texts[:reported]), ("corpus", texts[reported:])):
        prompts = (text[len(text) // 2 :].partition("\n")[2][: 60 if sizes.is_tiny else 300] for text in files)
        rows = [json.dumps({"prompt": prompt}) + "\n" for prompt in prompts if prompt.strip()]
        (scratch / f"{name}.jsonl").write_text("".join(rows))

    texts = texts[reported:]
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts[:1000], 512 if sizes.is_tiny else 8192, special_tokens=[_END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token=_END)
    tokens = torch.cat([torch.tensor([*ids, tokenizer.eos_token_id]) for ids in tokenizer(texts).input_ids])
    heads = 1 if sizes.is_tiny else 6
    # The draft differs only in depth, so that one compilation of a layer serves both.
    layers = {"target": 2, "draft": 1} if sizes.is_tiny else {"target": 12, "draft": 2}
    seconds = {"target": 2, "draft": 1} if sizes.is_tiny else {"target": 25, "draft": 5}
    for name in layers:
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=heads * _HEAD_DIM,
            intermediate_size=3 * heads * _HEAD_DIM,
            num_hidden_layers=layers[name],
            num_attention_heads=heads,
            num_key_value_heads=max(1, heads // 3),
            tie_word_embeddings=True,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
        )
        model = AutoModelForCausalLM.from_config(config).to(hardware.device)
        losses = _pretrain(model, tokens, (4, 64) if sizes.is_tiny else (32, 512), seconds[name], hardware)
        model.to(torch.bfloat16).save_pretrained(scratch / name)
        tokenizer.save_pretrained(scratch / name)
        summary = f"{model.num_parameters() / 1e6:.1f}M parameters; loss from {losses[0]:.2f} to {losses[-1]:.2f}"
        yield Figure(f"The stand-in {name} learns", summary, passed=losses[-1] < losses[0])


def _python_source(characters: int) -> list[str]:
    folders = {sysconfig.get_path("stdlib"), Path(torch.__file__).parents[1]}
    paths = sorted({path for folder in folders for path in Path(folder).rglob("*.py") if path.is_file()})
    random.Random(0).shuffle(paths)
    texts = []
    while paths and characters > 0:
        text = paths.pop().read_text(encoding="utf-8", errors="ignore")[:20_000]
        if len(text) > 1200:
            texts.append(text)
            characters -= len(text)
    return texts


def _pretrain(
    model: PreTrainedModel, tokens: torch.Tensor, batch_shape: tuple[int, int], seconds: float, hardware: Hardware
) -> list[float]:
    """Return each step's loss."""
    batch_size, length = batch_shape
    windows = tokens.to(hardware.device).unfold(0, length, 1)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    began = time.perf_counter()
    losses: list[float] = []
    while (done := (time.perf_counter() - began) / seconds) < 1 or len(losses) < 10:
        optimizer.param_groups[0]["lr"] = 1e-3 * max(0.1, min(done / 0.1, 1 - done))
        batch = windows[torch.randint(len(windows), (batch_size,))]
        with hardware.autocast():
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which also keeps the clock in step with the GPU
    return losses
