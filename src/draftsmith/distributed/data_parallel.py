"""What DDP, DeepSpeed or FSDP wraps, and the settings under which each of them trains as one process would."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from accelerate import DistributedType, PartialState
from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env
from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from draftsmith.train.task import Task

Backend = Literal["replicas", "zero2", "zero3", "fsdp"]
LAUNCHES = {"replicas": "DDP", "zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp": "FSDP"}


def launched_backend() -> Backend:
    """As `accelerate launch` announces it."""
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return "zero3" if DeepSpeedPlugin(zero3_init_flag=False).hf_ds_config.is_zero3() else "zero2"
    return "fsdp" if parse_flag_from_env("ACCELERATE_USE_FSDP") else "replicas"


class TrainableParams(nn.Module):
    """A task's trainable weights as one flat module, which lends them back to the task for each pass.

    So they are gathered once for a whole pass, and a family may read any weight anywhere. Frozen weights stay out of
    every wrapper and checkpoint. Precision is autocast's, over float32 weights, whatever wraps them.
    """

    task: Task

    def __init__(self, task: Task) -> None:
        super().__init__()
        vars(self)["task"] = task  # not a submodule
        tuned = task.drafter.tuned_target
        modules = [*task.modules(), *(tuned.twin.model.modules() if tuned else ())]
        self._owners: list[tuple[nn.Module, str, str]] = []
        names: dict[Tensor, str] = {}
        for module in modules:
            for attribute, weight in module.named_parameters(recurse=False):
                if weight.requires_grad:
                    self.register_parameter(name := names.setdefault(weight, f"weight{len(names)}"), weight)
                    self._owners.append((module, attribute, name))

    def forward(self, **batch: Any) -> Tensor:
        self._lend(dict(self._parameters))
        # Made first, this is differentiated last. Every weight then gets a gradient, in one order on every rank,
        # whatever that rank's rows made of the graph: DeepSpeed pairs the ranks' gradients by their order.
        anchor = torch.stack([weight.sum() for weight in self.parameters()]).sum() * 0
        with self.task.autocast():
            return self.task.train()(**batch) + anchor

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The task has its whole weights inside this block, to read. Every rank must enter it."""
        with ExitStack() as stack:
            if hasattr(self, "unshard"):
                fsdp: Any = self
                fsdp.unshard()
                stack.callback(fsdp.reshard)
            elif hasattr(next(self.parameters()), "ds_id"):
                import deepspeed

                stack.enter_context(deepspeed.zero.GatheredParameters(list(self.parameters())))
            self._lend(dict(self._parameters))
            yield

    def hand_back(self) -> None:
        """Leaves the task with plain weights of its own, free of any wrapper's shards and hooks."""
        with self.gathered():
            self._lend({name: nn.Parameter(weight.detach().clone()) for name, weight in self.named_parameters()})
        unset_hf_deepspeed_config()  # or transformers would partition every model that it loads from now on

    def _lend(self, weights: dict[str, Any]) -> None:
        for module, attribute, name in self._owners:
            module._parameters[attribute] = weights[name]


def configure_backend(arguments: TrainingArguments, device: torch.device, parameters: int) -> None:
    backend = launched_backend()
    if backend.startswith("zero"):
        import deepspeed

        config = arguments.deepspeed_plugin.deepspeed_config  # type: ignore[union-attr]
        # The recipe decides these, so that it trains the same weights under any launcher.
        by_recipe = ("gradient_clipping", "gradient_accumulation_steps", "train_micro_batch_size_per_gpu")
        config |= dict.fromkeys((*by_recipe, "train_batch_size"), "auto")
        config |= {"bf16": {"enabled": False}, "fp16": {"enabled": False}}
        zero = config["zero_optimization"]
        zero.setdefault("reduce_bucket_size", min(parameters, 2**27))  # the default takes 2 GB, for any drafter
        if backend == "zero3":
            zero.setdefault("stage3_param_persistence_threshold", 0)
        # An optional kernel for CPUs, which takes minutes to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if backend != "replicas" and device.type == "cpu":
        # accelerate offers these only to accelerators, and would silently train unsynchronised. Both work over gloo.
        kind = DistributedType.MULTI_GPU if backend == "fsdp" else DistributedType.DEEPSPEED
        PartialState._shared_state.update(distributed_type=kind, _cpu=False)
        arguments.use_cpu = False
