"""Where a run's target lies. Decoding always has it whole, in one process. Training may shard it over all of them."""

import gc
from dataclasses import replace

import psutil
import torch

from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.models import introspection as anatomy
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils import launcher

_MOST_OF_MEMORY = 0.6  # the rest is for the cache, or for the drafter and its optimizer


class Placement:
    """Holds one copy of the target at a time. If it is too large for each process, one on each machine decodes."""

    def __init__(self, checkpoint: ModelSpec, team: ProcessGroup) -> None:
        self.checkpoint, self.team, self._hardware = checkpoint, team, checkpoint.hardware
        asked = self._hardware.runtime.shard_target
        fits = team.world_size == 1 or asked is False or all(team.all_gather_object(self._fits()))
        self.is_sharded = team.world_size > 1 and bool(asked or not fits)
        self.decoders = team.new_group(fits or launcher.local_rank() == 0)
        if not fits and self._hardware.device.type == "cuda":
            spread = self._hardware.runtime.model_copy(update={"device": "spread"})
            checkpoint.hardware = replace(self._hardware, runtime=spread)
        self._whole: LanguageModel | None = None
        self._sharded: LanguageModel | None = None

    def whole(self) -> LanguageModel:
        assert self.decoders
        self._whole = self._whole or LanguageModel.load(self.checkpoint)
        return self._whole

    def for_training(self) -> LanguageModel:
        if not self.is_sharded:
            return self.whole()
        if not self._sharded:
            self.release()
            self.team.barrier()  # a spread target has left the other processes' GPUs
            self._sharded = self._load_sharded()
        return self._sharded

    def end_training(self) -> None:
        if self.is_sharded:
            self.release()
            self.team.barrier()

    def release(self) -> None:
        self._whole = self._sharded = None
        gc.collect()
        torch.cuda.empty_cache()

    def _fits(self) -> bool:
        device = self._hardware.device
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
        else:
            memory = psutil.virtual_memory().total // launcher.local_world_size()
        size = self.checkpoint.parameter_count * self._hardware.dtype.itemsize
        return self._hardware.spread or size <= _MOST_OF_MEMORY * memory

    def _load_sharded(self) -> LanguageModel:
        """Only the layers are sharded: drafters and the loss read the embeddings and the head directly."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        # In their stored dtype the weights are mapped from their files, so a machine's processes share one copy.
        on_cpu = ModelSpec(self.checkpoint.name, replace(self._hardware, device=torch.device("cpu")))
        model, device = on_cpu.load().requires_grad_(False), self._hardware.device
        decoder = model.get_decoder()
        layers = anatomy.find_layers(decoder)
        inside = {weight for layer in layers for weight in layer.parameters()}
        outside = {weight for weight in model.parameters() if weight not in inside}
        for tensor in [*outside, *model.buffers()]:
            tensor.data = tensor.data.to(device)
        mesh = init_device_mesh(device.type, (self.team.world_size,))
        for layer in layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        # With a common root, each layer is fetched while the one before it runs.
        fully_shard(decoder, mesh=mesh, ignored_params=outside)
        return LanguageModel(model, self._hardware, self.checkpoint.name, frozen=False)
