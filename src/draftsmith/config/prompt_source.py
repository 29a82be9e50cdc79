"""Where prompts come from, and the settings that settle what a file leaves open."""

from pydantic import BaseModel, ConfigDict, Field


class PromptSource(BaseModel):
    """One input of prompts. Only `path` is needed for an ordinary file."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    path: str = Field(description="A file, folder, glob, - (standard input) or hf:OWNER/NAME:CONFIG:SPLIT.")
    weight: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="Its share of the rows, relative to the others."
    )
    column: str | None = Field(
        default=None,
        description="The column of the prompts: a name, a dotted path, or a number where there is no header.",
    )
    encoding: str | None = Field(default=None, description="The text encoding, such as cp1250.")
    container: str | None = Field(
        default=None, description="jsonl, json, csv, tsv, semicolon, pipe, column, text, xlsx, parquet or arrow."
    )
    skip_bad_rows: bool = Field(default=False, description="Skip and count broken rows instead of stopping.")
