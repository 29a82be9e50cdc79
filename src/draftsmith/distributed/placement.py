"""Where a run's target is loaded. Decoding always has all of it in one process, and training may shard it."""

import gc
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch

from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.models import introspection
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils import launcher

MAX_MEMORY_FRACTION = 0.6  # The rest is for the KV cache, or for the drafter and its optimizer.


def fits_one_process(spec: ModelSpec) -> bool:
    hardware = spec.hardware
    if hardware.device.type == "cuda":
        memory = torch.cuda.get_device_properties(hardware.device).total_memory
    else:
        memory = psutil.virtual_memory().total // launcher.local_world_size()
    return hardware.is_spread or spec.parameter_count * hardware.dtype.itemsize <= MAX_MEMORY_FRACTION * memory


class Placement:
    """Holds one copy of the target at a time.

    If the target is too large for every rank to have its own, one rank on each machine decodes, with all of that
    machine's GPUs. `spec` loads the target in that way, and `inference_group` is None on the other ranks.
    A target that is on a server needs no such care, and `load_served` gives it on every rank.
    """

    def __init__(
        self, spec: ModelSpec, group: ProcessGroup, load_served: Callable[[], LanguageModel] | None = None
    ) -> None:
        self.spec = spec
        self.group = group
        self._hardware = spec.hardware
        hardware = spec.hardware
        self._load_served = load_served
        shard_target = False if load_served else hardware.runtime.shard_target
        fits = group.world_size == 1 or shard_target is False or all(group.all_gather_object(fits_one_process(spec)))
        self.is_sharded = group.world_size > 1 and (bool(shard_target) or not fits)
        self.inference_group = group.new_group(fits or launcher.local_rank() == 0)
        if not fits and hardware.device.type == "cuda":
            runtime = hardware.runtime.model_copy(update={"device": "spread"})
            self.spec = spec.on_hardware(replace(hardware, runtime=runtime))
        self._unsharded: LanguageModel | None = None
        self._sharded: LanguageModel | None = None

    def unsharded(self) -> LanguageModel:
        assert self.inference_group
        if self._load_served:
            return self._load_served()
        self._unsharded = self._unsharded or LanguageModel.load(self.spec)
        return self._unsharded

    def for_training(self) -> LanguageModel:
        if not self.is_sharded:
            return self.unsharded()
        if not self._sharded:
            self.release()
            self.group.barrier()  # A target that was spread must first leave the other ranks' GPUs.
            self._sharded = self._load_sharded()
        return self._sharded

    def end_training(self) -> None:
        if self.is_sharded:
            self.release()
            self.group.barrier()

    def release(self) -> None:
        self._unsharded = None
        self._sharded = None
        gc.collect()
        torch.cuda.empty_cache()

    def _load_sharded(self) -> LanguageModel:
        """Shard the decoder layers only, because drafters and the loss read the embeddings and the LM head directly."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        device = self._hardware.device
        # Weights in their stored dtype are memory-mapped, so the ranks on a machine share one copy while they load.
        on_cpu = self.spec.on_hardware(replace(self._hardware, device=torch.device("cpu")))
        model = on_cpu.load().requires_grad_(False)
        decoder = introspection.find_decoder(model)
        layers = introspection.find_layers(decoder)
        sharded = {parameter for layer in layers for parameter in layer.parameters()}
        replicated = set(model.parameters()) - sharded
        for tensor in [*replicated, *model.buffers()]:
            tensor.data = tensor.data.to(device)
        mesh = init_device_mesh(device.type, (self.group.world_size,))
        for layer in layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        # Under a common root, each layer is prefetched while the one before it runs.
        fully_shard(decoder, mesh=mesh, ignored_params=replicated)
        return LanguageModel(model, self._hardware, self.spec.name, frozen=False, spec=self.spec)
