"""One module for each family, and the tables that name them."""

from collections.abc import Callable

from draftsmith.drafters.base import Drafter, TrainableDrafter
from draftsmith.drafters.families.dflash import DFlash, DSpark
from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.drafters.families.eagle3 import Eagle3
from draftsmith.drafters.families.fastdraft import FastDraft
from draftsmith.drafters.families.hydra import Hydra
from draftsmith.drafters.families.kangaroo import Kangaroo
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.drafters.families.medusa import Medusa
from draftsmith.drafters.families.recycling import Recycling
from draftsmith.models.language_model import LanguageModel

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
    )
}

TRAINING_FREE: dict[str, Callable[[LanguageModel], Drafter]] = {
    Lookup.family: lambda target: Lookup(),
    Recycling.family: Recycling,
}
