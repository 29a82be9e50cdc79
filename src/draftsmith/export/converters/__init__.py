"""Each family that a serving engine can run has one converter, and one line in the table here."""

from typing import Any

from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.errors import DraftsmithError
from draftsmith.export.converter import Converter
from draftsmith.export.converters.decoder_config import stated_architecture
from draftsmith.export.converters.dflash import DFlash2Converter, DFlashConverter, DSparkConverter
from draftsmith.export.converters.draft_model import DraftModelConverter
from draftsmith.export.converters.eagle3 import Eagle3Converter
from draftsmith.export.converters.medusa import MedusaConverter
from draftsmith.export.converters.mtp import MTPConverter

# The first converter that recognizes a foreign config.json reads it, so those with the loosest tests come last.
CONVERTERS: list[Converter] = [
    MTPConverter(),
    MedusaConverter(),
    DFlash2Converter(),
    DSparkConverter(),
    DFlashConverter(),
    Eagle3Converter(),
    DraftModelConverter(),
]


def converter_for(family: type[TrainableDrafter]) -> Converter:
    return next((converter for converter in CONVERTERS if converter.converts(family)), Converter())


def recognize_family(name: str, config_json: dict[str, Any]) -> type[TrainableDrafter]:
    """Return the family of the drafter `name`, which another tool wrote."""
    apart = [each.drafter_class for each in CONVERTERS if not each.replaces_target]
    known = ", ".join(sorted(each.family for each in apart if each.needs_hidden_states))
    for converter in CONVERTERS:
        may_be_speculator = "speculators" in converter.formats or "speculators_model_type" not in config_json
        if may_be_speculator and converter.recognizes(config_json):
            return converter.drafter_class
    kind = "speculator" if "speculators_model_type" in config_json else "drafter"
    raise DraftsmithError(
        f"{name} is a {stated_architecture(config_json)} {kind}, a method that Draftsmith lacks. "
        f"It reads draft models, and {known}."
    )
