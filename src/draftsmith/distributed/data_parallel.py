"""Data-parallel training through Accelerate. DDP, ZeRO and FSDP each train the weights that one process would."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin, GradientAccumulationPlugin, parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations import unset_hf_deepspeed_config

# Checkpoints store these names. "replicas" is DDP, or a single process.
Backend = Literal["replicas", "zero2", "zero3", "fsdp"]
BACKEND_NAMES = {"replicas": "DDP", "zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp": "FSDP"}


def launched_backend() -> Backend:
    """Return the backend that the config of `accelerate launch` asks for."""
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return "zero3" if DeepSpeedPlugin(zero3_init_flag=False).hf_ds_config.is_zero3() else "zero2"
    return "fsdp" if parse_flag_from_env("ACCELERATE_USE_FSDP") else "replicas"


class _Owner(NamedTuple):
    module: nn.Module
    attribute: str
    flat_name: str


class TrainableParams(nn.Module):
    """The trainable parameters of some modules, as one flat module for DDP, ZeRO or FSDP to wrap.

    Sharded parameters are therefore gathered once for a whole forward pass, in which any code may read any of them.
    Frozen parameters stay out of the wrapper and out of its checkpoints.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        super().__init__()
        self._owners: list[_Owner] = []
        flat_names: dict[Tensor, str] = {}
        for module in nn.ModuleList(roots).modules():
            for attribute, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    flat_name = flat_names.setdefault(parameter, f"weight{len(flat_names)}")
                    self.register_parameter(flat_name, parameter)
                    self._owners.append(_Owner(module, attribute, flat_name))

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        self.rebind()
        # This term is built first, so it is differentiated last. Every parameter then gets a gradient, in the same
        # order on all ranks whatever their batches were. DeepSpeed matches the ranks' gradients by that order.
        zero = torch.stack([parameter.sum() for parameter in self.parameters()]).sum() * 0
        return compute_loss() + zero

    def rebind(self, copy: bool = False) -> None:
        """Give the modules the parameters that this one holds now, or copies. FSDP replaces them when it gathers."""
        parameters = dict(self.named_parameters())
        if copy:
            parameters = {name: nn.Parameter(parameter.detach().clone()) for name, parameter in parameters.items()}
        for module, attribute, flat_name in self._owners:
            module.register_parameter(attribute, parameters[flat_name])


class DataParallel:
    """Trainable parameters and their optimizer, wrapped for the launched backend. Every rank must make each call."""

    def __init__(
        self,
        params: TrainableParams,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        accumulation_steps: int,
        max_grad_norm: float,
    ) -> None:
        self.params = params
        self.max_grad_norm = max_grad_norm
        self.backend = launched_backend()
        self.is_sharded = self.backend != "replicas"
        self.is_deepspeed = self.backend in ("zero2", "zero3")
        self.accelerator = self._create_accelerator(device, accumulation_steps)
        self.model, self.optimizer = self.accelerator.prepare(params, optimizer)

    def forward_backward(self, compute_loss: Callable[[], Tensor], num_tokens: int, is_last: bool) -> Tensor:
        """Accumulate the gradient of one micro-batch, and return its part of the step's mean loss.

        `compute_loss` sums over tokens, and `num_tokens` counts those of the whole step on all ranks. So every token
        weighs the same, however the step is split.
        """
        accelerator = self.accelerator
        accelerator.sync_gradients = is_last
        with nullcontext() if is_last or self.is_deepspeed else accelerator.no_sync(self.model):
            loss = self.model(compute_loss)
            options = {"scale_wrt_gas": False} if self.is_deepspeed else {}
            # The backend averages the ranks' gradients, and we want their sum.
            accelerator.backward(loss * accelerator.num_processes / num_tokens, **options)
        return loss.detach() / num_tokens

    def clip_gradients(self) -> float:
        """Return their norm before clipping. If it is not finite they are dropped, and the step changes nothing."""
        # DeepSpeed has already clipped and stepped, or skipped the step, in the last backward pass.
        if self.is_deepspeed and self.optimizer.step_was_skipped:
            return math.nan
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        norm = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        if not math.isfinite(norm):
            self.model.zero_grad()
        return norm

    def optimizer_step(self) -> None:
        self.optimizer.step()
        self.model.zero_grad()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Let the modules read their whole parameters outside a forward pass."""
        with ExitStack() as stack:
            if self.backend == "fsdp":
                self.model.unshard()
                stack.callback(self.model.reshard)
            elif self.backend == "zero3":
                import deepspeed

                stack.enter_context(deepspeed.zero.GatheredParameters(list(self.params.parameters())))
            self.params.rebind()
            yield

    def unwrap(self) -> None:
        """Leave the modules with ordinary parameters, free of the backend's shards and hooks."""
        with self.gathered():
            self.params.rebind(copy=True)
        unset_hf_deepspeed_config()  # Otherwise transformers would partition every model that it loads from now on.
        self.accelerator.free_memory()

    def _create_accelerator(self, device: torch.device, accumulation_steps: int) -> Accelerator:
        AcceleratorState._reset_state(reset_partial_state=True)  # An earlier stage has left its own plugins there.
        deepspeed_plugin = self._deepspeed_plugin(accumulation_steps) if self.is_deepspeed else None
        state = PartialState(cpu=device.type == "cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        elif self.is_sharded:
            # Both work over gloo, but Accelerate offers them only on GPUs, and would silently fall back on DDP.
            state.distributed_type = DistributedType.DEEPSPEED if self.is_deepspeed else DistributedType.MULTI_GPU
        return Accelerator(
            device_placement=False,
            mixed_precision="no",  # The caller autocasts over float32 parameters, whatever the launcher's config says.
            deepspeed_plugin=deepspeed_plugin,
            # With more than one step, Accelerate would divide the loss by their number, except under DeepSpeed.
            gradient_accumulation_plugin=GradientAccumulationPlugin(accumulation_steps if self.is_deepspeed else 1),
            # With one micro-batch a step, DDP's buckets then hold the only copy of the gradients.
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
        )

    def _deepspeed_plugin(self, accumulation_steps: int) -> DeepSpeedPlugin:
        """Overrule the launcher's config wherever it would change the trained weights."""
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It is optional, and takes minutes to compile.
        plugin = DeepSpeedPlugin()
        config: dict[str, Any] = plugin.deepspeed_config
        config["gradient_clipping"] = self.max_grad_norm
        config["gradient_accumulation_steps"] = accumulation_steps
        config["train_micro_batch_size_per_gpu"] = 1  # DeepSpeed requires one, but only counts samples with it.
        config["train_batch_size"] = "auto"
        config["bf16"] = {"enabled": False}
        config["fp16"] = {"enabled": False}
        config.pop("optimizer", None)
        config.pop("scheduler", None)
        num_parameters = sum(parameter.numel() for parameter in self.params.parameters())
        # The default bucket takes 2 GB, however small the model is.
        config["zero_optimization"].setdefault("reduce_bucket_size", min(num_parameters, 2**27))
        if self.backend == "zero3":
            config["zero_optimization"].setdefault("stage3_param_persistence_threshold", 0)
        return plugin
