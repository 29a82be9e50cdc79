"""How large each check is."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Sizes:
    target: str = "8B"  # of LLAMA_SHAPES, as is the draft
    draft: str = "1B"
    timed_rounds: int = 40
    timed_steps: int = 5
    contexts: tuple[int, ...] = (512, 8192)
    batch_sizes: tuple[int, ...] = (1, 8, 32)
    copied_bytes: int = 2**30
    matmul_side: int = 8192
    loss_tokens: int = 8192
    training_lengths: tuple[int, ...] = (2048, 8192, 16384)

    @property
    def is_tiny(self) -> bool:
        return self.target == "tiny"


SIZES = {
    "8B": Sizes(),
    "1B": replace(Sizes(), target="1B", loss_tokens=4096, training_lengths=(2048, 4096)),
    "tiny": Sizes("tiny", "tiny", 2, 1, (16, 130), (1, 2), 2**20, 64, 128, (32, 64)),
}
