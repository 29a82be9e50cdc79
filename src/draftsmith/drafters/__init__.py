"""One module for each family, and the tables that name them."""

from collections.abc import Callable

from draftsmith.drafters.base import Drafter, TrainedDrafter
from draftsmith.drafters.lookup import Lookup
from draftsmith.drafters.recycling import Recycling
from draftsmith.drafters.standalone import Standalone
from draftsmith.target.model import LanguageModel

FAMILIES: dict[str, type[TrainedDrafter]] = {
    Standalone.family: Standalone,
}

TRAINING_FREE: dict[str, Callable[[LanguageModel], Drafter]] = {
    Lookup.family: lambda target: Lookup(),
    Recycling.family: Recycling,
}
