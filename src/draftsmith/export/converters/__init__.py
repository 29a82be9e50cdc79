"""Each family that a serving engine can run has one converter, and one line in the table here."""

from typing import Any

from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.errors import DraftsmithError
from draftsmith.export.converter import Converter
from draftsmith.export.converters.dflash import DFlashConverter, DSparkConverter
from draftsmith.export.converters.draft_model import DraftModelConverter
from draftsmith.export.converters.eagle3 import Eagle3Converter
from draftsmith.export.converters.medusa import MedusaConverter

# The first converter that recognizes a foreign config.json reads it, so those with the loosest tests come last.
CONVERTERS: list[Converter] = [
    MedusaConverter(),
    DSparkConverter(),
    DFlashConverter(),
    Eagle3Converter(),
    DraftModelConverter(),
]


def converter_for(family: type[TrainableDrafter]) -> Converter:
    return next((converter for converter in CONVERTERS if converter.converts(family)), Converter())


def recognize_family(name: str, config_json: dict[str, Any]) -> type[TrainableDrafter]:
    """Return the family of the drafter `name`, which another tool wrote."""
    if "speculators_model_type" in config_json:
        stated = str(config_json["speculators_model_type"]).lower()
        known = sorted(converter.drafter_class.family for converter in CONVERTERS if "speculators" in converter.formats)
        if stated not in known:
            raise DraftsmithError(f"{name} is a {stated} speculator. Draftsmith reads only these: {', '.join(known)}.")
    return next(converter.drafter_class for converter in CONVERTERS if converter.recognizes(config_json))
