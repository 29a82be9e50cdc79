"""One module for each family, and the tables that name them."""

from collections.abc import Callable

from draftsmith.drafters.base import Drafter, TrainedDrafter
from draftsmith.drafters.dflash import DFlash, DSpark
from draftsmith.drafters.eagle3 import Eagle3
from draftsmith.drafters.fastdraft import FastDraft
from draftsmith.drafters.hydra import Hydra
from draftsmith.drafters.kangaroo import Kangaroo
from draftsmith.drafters.lookup import Lookup
from draftsmith.drafters.medusa import Medusa
from draftsmith.drafters.recycling import Recycling
from draftsmith.drafters.standalone import Standalone
from draftsmith.target.model import LanguageModel

FAMILIES: dict[str, type[TrainedDrafter]] = {
    family.family: family
    for family in (
        Standalone,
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
