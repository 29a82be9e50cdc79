"""One module for each drafter family, and the tables that name them."""

from collections.abc import Callable
from pathlib import Path

from draftsmith.drafters.base import Drafter
from draftsmith.drafters.datastore import Datastore
from draftsmith.drafters.families.dflash import DFlash, DSpark
from draftsmith.drafters.families.dflash2 import DFlash2
from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.drafters.families.eagle3 import Eagle3
from draftsmith.drafters.families.fastdraft import FastDraft
from draftsmith.drafters.families.hydra import Hydra
from draftsmith.drafters.families.kangaroo import Kangaroo
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.drafters.families.medusa import Medusa
from draftsmith.drafters.families.mtp import MTP
from draftsmith.drafters.families.recycling import Recycling
from draftsmith.drafters.families.skip import Skip
from draftsmith.drafters.families.suffix import Suffix
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead

FAMILIES: dict[str, type[TrainableDrafter]] = {
    family.family: family
    for family in (
        DraftModel,
        FastDraft,
        Medusa,
        Hydra,
        Kangaroo,
        Eagle3,
        DFlash,
        DSpark,
        DFlash2,
        MTP,
    )
}

TRAINING_FREE: dict[str, Callable[[EmbeddingsAndHead], Drafter]] = {
    Lookup.family: lambda target: Lookup(),
    Suffix.family: lambda target: Suffix(Datastore(target.device)),
    Recycling.family: Recycling,
    Skip.family: Skip,
}


def is_training_free(name: str) -> bool:
    """`mtp` is the target's own head, unless a drafter's folder has that name."""
    if name == MTP.family:
        return not any(Path(name).glob("*.safetensors"))
    return name in TRAINING_FREE or name.startswith((f"{Suffix.family}:", f"{Skip.family}:"))
