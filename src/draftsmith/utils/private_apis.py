"""Every private name of another library that Draftsmith uses, each with the reason why no public one will do.

tests/test_private_apis.py fails when one of them goes away, and when another module uses such a name.
"""


def reset_accelerate_state() -> None:
    """Forget the device, precision and plugins of the last `Accelerator`, as transformers does for each `Trainer`.

    Accelerate keeps them for the life of the process, and refuses a second `Accelerator` with other settings.
    """
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def disable_deepspeed_shared_memory_kernel() -> None:
    """Keep DeepSpeed from compiling an optional all-reduce for CPUs, which takes minutes. It has no setting for it."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
