"""Where the target is loaded. tests/cluster trains on a sharded one."""

from dataclasses import replace

import pytest
import torch
from helpers import tiny

from draftsmith.distributed import placement
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.models.model_spec import ModelSpec


class AgreeingGroup(ProcessGroup):
    """A test double, in which every rank sends what this one does."""

    def all_gather_object(self, value):
        return [value] * self.world_size


@pytest.mark.parametrize("fits", [True, False])
def test_a_target_too_large_for_one_gpu_is_spread_and_the_given_spec_is_unchanged(models, monkeypatch, fits):
    monkeypatch.setattr(placement, "fits_one_process", lambda spec: fits)
    on_gpu = replace(tiny.hardware(), device=torch.device("cuda", 0))
    spec = ModelSpec(models["target"], on_gpu)
    placed = placement.Placement(spec, AgreeingGroup(rank=0, world_size=2))
    assert placed.is_sharded == placed.spec.hardware.is_spread == (not fits)
    assert spec.hardware is on_gpu and not on_gpu.is_spread
