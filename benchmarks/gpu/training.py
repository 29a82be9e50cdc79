"""The loss and whole training steps, on Llamas with random weights, against the matmuls that they need."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from common.figures import alternate
from common.random_models import random_drafter, random_llama

from draftsmith.config.loader import built_in_recipes, load_recipe
from draftsmith.config.recipe import Recipe, TrainSettings
from draftsmith.corpus.shards import Example
from draftsmith.drafters.families import FAMILIES
from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.drafters.families.eagle3 import Eagle3
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.models.hardware import Hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.lm_head import LMHead
from draftsmith.train.distillation import DistillationTask
from draftsmith.train.loss import HiddenAndHead, distillation_loss
from draftsmith.train.memory import training_memory
from draftsmith.train.objectives import forward_kl
from draftsmith.train.time_budget import DummyRun
from gpu.results import Figure
from gpu.sizes import Sizes


def kl_loss(hardware: Hardware, sizes: Sizes, scratch: Path) -> Iterator[Figure]:
    """As in training: the draft's LM head is float32 under autocast, and its gradient counts towards the memory."""
    teacher_head = random_llama(sizes.target, hardware).lm_head.weight.detach()
    head = random_llama(sizes.draft, hardware, torch.float32).lm_head.weight
    cast_head = head.detach().to(hardware.dtype)
    hidden = cast_head.new_empty(sizes.loss_tokens, head.shape[1]).normal_().requires_grad_()
    teacher_hidden = teacher_head.new_empty(sizes.loss_tokens, teacher_head.shape[1]).normal_()
    labels = torch.zeros(sizes.loss_tokens, dtype=torch.long, device=hardware.device)

    def loss() -> None:
        teacher = HiddenAndHead(teacher_hidden, LMHead(teacher_head))
        with hardware.autocast():
            total, _ = distillation_loss(HiddenAndHead(hidden, LMHead(head)), teacher, labels, forward_kl)
        torch.autograd.grad(total, (hidden, head))

    @torch.no_grad()
    def matmuls() -> object:
        logits = hidden @ cast_head.T
        return teacher_hidden @ teacher_head.T, logits @ cast_head, logits.T @ hidden

    ours, bare = alternate({"loss": loss, "matmuls": matmuls}, hardware.device, 2 * sizes.timed_steps).values()
    yield Figure(f"The KL loss with its gradient, for {sizes.loss_tokens:,} tokens", 1e3 * ours, "{:.1f} ms")
    yield Figure("The KL loss, over its own matmuls", ours / bare, "{:.2f}", 1.2, 1.05)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    loss()
    yield _gigabytes("The KL loss: memory beyond its inputs", torch.cuda.max_memory_allocated() - before)


def eagle3_training(hardware: Hardware, sizes: Sizes, scratch: Path) -> Iterator[Figure]:
    """A step of large/eagle3: the target's forward, seven unrolled steps, the loss, backward and AdamW."""
    matrix = torch.randn(sizes.matmul_side, sizes.matmul_side, device=hardware.device, dtype=hardware.dtype)
    rate = 2 * sizes.matmul_side**3 / alternate({"mm": partial(torch.mm, matrix, matrix)}, hardware.device, 20)["mm"]
    yield Figure("The matmul rate", rate / 1e12, "{:.0f} TFLOP/s")
    recipe = load_recipe("large/eagle3", {"train.batch_rows": 2} if sizes.is_tiny else {})
    target = LanguageModel(random_llama(sizes.target, hardware), hardware)
    drafter = _drafter_of(recipe, target)

    def measure(length: int, settings: TrainSettings) -> tuple[float, float]:
        """Return tokens a second, and their share of the matmul rate."""
        examples = [_random_example(0, length, drafter.config.draft_vocab_size) for _ in range(settings.batch_rows)]
        step = partial(DummyRun(DistillationTask(drafter, target, settings)).step, examples)
        speed = (
            len(examples) * length / alternate({"step": step}, hardware.device, sizes.timed_steps, warm_ups=2)["step"]
        )
        return speed, speed * _flops_per_token(target, drafter, length) / rate

    length, *longer = sizes.training_lengths
    speed, share = measure(length, recipe.train)
    yield Figure(f"EAGLE-3 training at length {length:,}", speed, "{:,.0f} tokens/s")
    yield Figure("EAGLE-3 training, as a share of the matmul rate", share, "{:.0%}", 0.4, 0.6)
    drafter.gradient_checkpointing_enable()
    for length in longer:
        torch.cuda.reset_peak_memory_stats()
        _, share = measure(length, TrainSettings(batch_rows=1, micro_batch_rows=1))
        name = f"EAGLE-3 training at length {length:,}, with gradient checkpointing"
        yield Figure(f"{name}: share of the matmul rate", share, "{:.0%}")
        yield _gigabytes(f"{name}: peak memory", torch.cuda.max_memory_allocated())


def recipe_memory(hardware: Hardware, sizes: Sizes, scratch: Path) -> Iterator[Figure]:
    """What `plan` would print for the large/ recipes of drafters that read hidden states, which need the most."""
    target = LanguageModel(random_llama(sizes.target, hardware), hardware)
    for name in (name for name in built_in_recipes() if name.startswith("large/")):
        recipe = load_recipe(name, {})
        if FAMILIES[recipe.drafter.family].needs_hidden_states:
            lengths = (8, 8) if sizes.is_tiny else (recipe.corpus.max_prompt_tokens, recipe.corpus.max_new_tokens)
            example = _random_example(*lengths, target.vocab_size)
            memory = training_memory(target, partial(_drafter_of, recipe, target), recipe.train, example)
            yield _gigabytes(f"{name}: peak memory at length {len(example.token_ids):,}", memory.one_process)


def beside_trl(hardware: Hardware, sizes: Sizes, scratch: Path) -> Iterator[Figure]:
    """A whole distillation step, with our loss and with those of TRL's GKDTrainer and DistillationTrainer."""
    if not importlib.util.find_spec("trl"):
        yield Figure("A distillation step beside TRL's", "skipped: TRL is not installed")
        return
    if sizes.target == "1B":
        yield Figure("A distillation step beside TRL's", "skipped: training the 1B draft takes 24 GB by itself")
        return
    from trl.experimental.gkd import GKDTrainer
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    target = LanguageModel(random_llama(sizes.target, hardware), hardware)
    draft = random_llama(sizes.draft, hardware, torch.float32).train()
    distillation = DistillationTask(DraftModel(LanguageModel(draft, hardware, frozen=False)), target, TrainSettings())
    optimizer = torch.optim.AdamW(draft.parameters(), lr=1e-6, fused=True)
    # A quarter of the loss's tokens, so that whole logits fit beside both models.
    ids = torch.randint(target.vocab_size, (2, sizes.loss_tokens // 8), device=hardware.device)
    loss_mask = torch.ones_like(ids, dtype=torch.bool)
    examples = [Example(sequence, [True] * len(sequence)) for sequence in ids.tolist()]

    def whole_logits() -> torch.Tensor:
        with torch.no_grad():
            teacher = target.model(ids, use_cache=False).logits[:, :-1]
        student = draft(ids, use_cache=False).logits[:, :-1]
        return GKDTrainer.generalized_jsd_loss(student, teacher, ids[:, 1:], beta=0.0)

    def chunked() -> torch.Tensor:
        with torch.no_grad():
            teacher = target.model.model(ids, use_cache=False).last_hidden_state[:, :-1]
        student = draft.model(ids, use_cache=False).last_hidden_state[:, :-1]
        heads = draft.lm_head.weight, target.lm_head.weight
        return _chunked_divergence_loss(student, teacher, *heads, loss_mask[:, 1:], 0.0)[0]

    def step(loss: Callable[[], torch.Tensor]) -> None:
        with hardware.autocast():
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    losses = {
        "Draftsmith's loss": lambda: distillation(distillation.make_batch(examples)) / ids.numel(),
        "TRL's loss on whole logits": whole_logits,
        "TRL's chunked loss": chunked,
    }
    steps = {name: partial(step, loss) for name, loss in losses.items()}
    for name, seconds in alternate(steps, hardware.device, sizes.timed_steps).items():
        yield Figure(f"A distillation step of {ids.numel():,} tokens, with {name}", 1e3 * seconds, "{:.1f} ms")


def _flops_per_token(target: LanguageModel, drafter: Eagle3, length: int) -> float:
    """Only what the method needs: 2 for each weight forward and 4 backward, and half of each causal attention."""

    def weights(module: torch.nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    config = drafter.config
    layers = target.model.model.layers
    attention = 2 * length * config.num_attention_heads * config.head_dim
    head = config.draft_vocab_size * config.hidden_size
    teacher = 2 * weights(layers) + len(layers) * attention + 2 * head
    unrolled_step = 6 * weights(drafter.midlayer) + 3 * attention + (6 if config.train_head else 4) * head
    return teacher + 6 * weights(drafter.fc) + config.depth * unrolled_step


def _drafter_of(recipe: Recipe, target: LanguageModel) -> TrainableDrafter:
    return random_drafter(recipe.drafter.family, target, torch.float32, **recipe.drafter.model_dump(exclude={"family"}))


def _random_example(prompt_tokens: int, response_tokens: int, vocab_size: int) -> Example:
    ids = torch.randint(vocab_size, (prompt_tokens + response_tokens,)).tolist()
    return Example(ids, [False] * prompt_tokens + [True] * response_tokens)


def _gigabytes(name: str, size: int) -> Figure:
    return Figure(name, size / 1e9, "{:.1f} GB", is_timed=False)
