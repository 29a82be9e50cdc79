import pytest
import torch

from draftsmith.config.recipe import RuntimeSettings
from draftsmith.errors import DraftsmithError
from draftsmith.models import hardware


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        ({"avx512_f": True}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
    ],
)
def test_bfloat16_only_where_it_is_native(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert hardware.choose_hardware(RuntimeSettings(device="cpu")).dtype == dtype


def test_the_launchers_single_thread_is_overruled_and_the_users_is_not(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setattr(hardware, "_usable_cores", lambda: 6)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    hardware.choose_hardware(RuntimeSettings(device="cpu"))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    hardware.choose_hardware(RuntimeSettings(device="cpu"))
    hardware.choose_hardware(RuntimeSettings(device="cpu", threads=3))
    assert chosen == [1, 6, 3]


def test_a_gpu_that_is_not_there():
    with pytest.raises(DraftsmithError, match="--device cuda:99"):
        hardware.choose_hardware(RuntimeSettings(device="cuda:99"))
