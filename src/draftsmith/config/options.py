"""The options of each command, declared once.

Every field is a keyword of the Python function. A field with a description is also a flag, with that as its help.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from draftsmith.config.recipe import (
    BatchSizes,
    DecodingSettings,
    EvalSettings,
    ExportFormat,
    RuntimeSettings,
    Section,
    ServerUrl,
    Sources,
)
from draftsmith.errors import DraftsmithError

Goal = Literal["download", "corpus", "drafter", "report"]  # This is where a run stops.

_PROMPT_PATHS = "a file, a folder, a glob, - for standard input, hf:OWNER/NAME[:CONFIG:SPLIT] or suite:NAME"

_EVAL = EvalSettings()
_TARGET = "The model to speed up, as a Hub id or a folder."
_DRAFTER = (
    "A trained drafter or a small model, as a Hub id or a folder; or one that needs no training: lookup (n-grams from "
    "the context), suffix[:CORPUS] (from earlier responses too), recycling (the target's own earlier predictions), "
    "skip[:LAYERS] (the target without some layers) or mtp (the target's own MTP head)."
)

_ENGINES = "vllm, sglang, gguf (llama.cpp), openvino, transformers or speculators"

Name = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Target = Annotated[Name | None, Field(description=f"{_TARGET} Default: the one that the drafter records.")]
Seed = Annotated[int, Field(ge=0, strict=True, description="The seed for sampling and for the choice of prompts.")]
KeepText = Annotated[bool, Field(description="Leave prompts and responses out of the report.")]
Rows = Annotated[int | None, Field(ge=1, description="Measure a random sample of this many prompts. Default: all.")]
TimedRows = Annotated[int, Field(ge=0, description="Time this many of the measured prompts.")]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value or []


class RuntimeOptions(RuntimeSettings):
    @property
    def runtime(self) -> RuntimeSettings:
        return RuntimeSettings(**self.model_dump(include=set(RuntimeSettings.model_fields)))


class RunOptions(RuntimeOptions):
    recipe: Name = Field(
        default="auto",
        description="A built-in recipe or a YAML file. `draftsmith recipes` lists the built-in ones. "
        "auto picks the method and its sizes.",
    )
    target: Name | None = Field(default=None, description=f"{_TARGET} Default: the recipe's.")
    draft: Name | None = Field(default=None, description="Start from this small model or trained drafter.")
    prompts: Sources = Field(
        default=[],
        description=f"The prompts that the target answers to make the training corpus: {_PROMPT_PATHS}. "
        "Repeat the flag for more. Default: the recipe's, or else the target writes its own.",
    )
    eval_prompts: Sources = Field(
        default=[],
        description="The prompts that the report measures on. "
        "Default: the recipe's, or else some that are held out of --prompts, or else a built-in set.",
    )
    engine: ExportFormat | None = Field(
        default=None,
        description=f"Train a drafter that this engine runs, and export it: {_ENGINES}. Default: the recipe's.",
    )
    budget: str | None = Field(
        default=None,
        description="Size the run to take this long, report included, such as 20m or 2h. "
        "Default: the recipe's, which for most built-in ones is 10m on a CPU and 1h on a GPU.",
    )
    corpus: Annotated[list[Path], BeforeValidator(_as_list)] = Field(
        default=[], description="Train on this finished corpus instead of writing one. Repeat the flag for more."
    )
    extend: bool = Field(
        default=False,
        description="Go on from the finished run in --out, with a larger budget, new prompts or a new version of "
        "the target. Its drafter and report are kept.",
    )
    out: Path | None = Field(default=None, description="The run's folder. Default: runs/RECIPE.")
    overrides: Mapping[str, Any] | None = Field(
        default=None, description="Override a recipe key, such as train.max_steps=100. Repeat the flag for more."
    )
    keep_text: KeepText = True
    dry_run: bool = Field(default=False, description="Check the inputs, print what the run would do, and stop.")
    hardware: str | None = Field(default=None, description="With --dry-run, plan for these GPUs, such as 8xH100.")

    @model_validator(mode="after")
    def _hardware_is_only_planned_for(self) -> Self:
        if self.hardware is not None and not self.dry_run:
            raise DraftsmithError("--hardware plans for GPUs that are not there. Pass --dry-run too.")
        return self

    @property
    def recipe_overrides(self) -> dict[str, Any]:
        """Return every recipe key that these options set, by its dotted name."""
        stated = self.model_dump(exclude_unset=True)
        inputs = {
            "target": self.target,
            "draft": self.draft,
            "engine": self.engine,
            "budget": self.budget,
            "corpus.prompts": stated.get("prompts"),
            "eval.prompts": stated.get("eval_prompts"),
        }
        overrides = {key: value for key, value in inputs.items() if value}
        overrides |= {f"runtime.{key}": stated[key] for key in RuntimeSettings.model_fields if key in stated}
        if "keep_text" in stated:
            overrides["eval.keep_text"] = self.keep_text
        return overrides | dict(self.overrides or {})


class CorpusOptions(RunOptions):
    part: str | None = Field(
        default=None, description="Write only this part of the corpus, as one job of an array. 0/8 is the first of 8."
    )

    @field_validator("part")
    @classmethod
    def _is_index_and_count(cls, part: str | None) -> str | None:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part or "")
        if part and not (match and int(match[1]) < int(match[2])):
            raise DraftsmithError(f"--part {part}: write INDEX/COUNT with the index from 0, such as 0/8.")
        return part


class GenerationSettings(DecodingSettings):
    """The settings that may change from one call of a loaded model to the next."""

    seed: Seed = 0
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...],
        BeforeValidator(_as_list),
        Field(description="End a response before this text. Repeat the flag for more."),
    ] = ()


class LoadOptions(GenerationSettings, RuntimeOptions):
    target: Target = None
    drafter: Name | None = Field(default=None, description=f"{_DRAFTER} Default: decode without a drafter.")

    @property
    def generation(self) -> GenerationSettings:
        return GenerationSettings(**self.model_dump(include=set(GenerationSettings.model_fields)))


class GenerateOptions(LoadOptions):
    prompt: str | None = Field(default=None, description="Answer this prompt, and stream the response.")
    prompts: Sources = Field(default=[], description=f"Answer each prompt in {_PROMPT_PATHS}.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if (self.prompt is not None) == bool(self.prompts):
            raise DraftsmithError("Pass either --prompt TEXT or --prompts FILE.")
        if self.policy and not self.drafter:
            raise DraftsmithError("--policy shapes a drafter's proposals. Pass --drafter too.")
        return self


class MeasureOptions(EvalSettings, RuntimeOptions):
    """The commands eval, compare, plan and tune share these."""

    prompts: Sources = Field(
        default=[],
        description=f"The prompts to measure on: {_PROMPT_PATHS}. Repeat the flag for more. Default: a built-in set.",
    )
    seed: Seed = 0


class EvalOptions(MeasureOptions):
    drafter: Name | None = Field(default=None, description=_DRAFTER)
    out: Path = Field(description="The folder for the report.")
    target: Target = None
    rows: Rows = None
    timed_rows: TimedRows = _EVAL.timed_rows
    batch_sizes: BatchSizes = Field(
        default=_EVAL.batch_sizes, description="Also estimate the speedup at these batch sizes. Pass '' for none."
    )
    keep_text: KeepText = True
    server: ServerUrl | None = Field(
        default=None,
        description="Measure this running vLLM, SGLang or llama.cpp. With --drafter, also predict its accepted length.",
    )
    baseline_server: ServerUrl | None = Field(
        default=None, description="The same model served without a drafter, which gives the speedup."
    )
    server_model: str | None = Field(default=None, description="The model to ask for, if the server has several.")
    concurrency: BatchSizes = Field(
        default=[1], min_length=1, description="Measure the server with each of these numbers of requests in flight."
    )

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        stated = self.model_dump(exclude_defaults=True).keys()
        if not self.server and (unused := stated & {"baseline_server", "server_model", "concurrency"}):
            raise DraftsmithError(f"--{min(unused).replace('_', '-')} is for a running server. Pass --server URL too.")
        if self.server and "policy" in stated:
            raise DraftsmithError("A server drafts as it was started. Leave out --policy.")
        return self

    @property
    def concurrencies(self) -> list[int]:
        """To a server, a batch size is a number of requests in flight."""
        if "concurrency" in self.model_fields_set:
            return sorted(set(self.concurrency))
        return sorted(set(self.batch_sizes if "batch_sizes" in self.model_fields_set else [])) or [self.batch_size]


class CompareOptions(MeasureOptions):
    drafters: list[Name] = Field(description="Two or more drafters to measure, or else reports or finished runs.")
    target: Target = None
    out: Path | None = Field(default=None, description="Also write comparison.json and comparison.md to this folder.")
    rows: Rows = None
    timed_rows: TimedRows = _EVAL.timed_rows

    @field_validator("drafters", mode="before")
    @classmethod
    def _are_two_or_more(cls, drafters: Any) -> list[str]:
        names = [] if isinstance(drafters, str | Path) else list(dict.fromkeys(map(str, drafters)))
        if len(names) < 2:
            raise DraftsmithError("Give two or more different drafters, or their reports.")
        return names

    @property
    def changes_measurement(self) -> bool:
        """Return whether an option is set that finished reports cannot follow."""
        return bool(self.model_dump(exclude={"drafters", "out", *RuntimeSettings.model_fields}, exclude_defaults=True))


class _PolicySearchOptions(MeasureOptions):
    policy: str | None = None
    engine: ExportFormat = Field(
        default="draftsmith", description=f"Consider only what this engine runs: {_ENGINES}. Default: Draftsmith's own."
    )

    @field_validator("policy")
    @classmethod
    def _is_not_given(cls, policy: str | None) -> None:
        if policy:
            raise DraftsmithError("plan and tune choose policies themselves. Leave out `policy`.")


class PlanOptions(_PolicySearchOptions):
    target: Name = Field(description=_TARGET)
    draft: Name | None = Field(default=None, description="Also try this draft model, which has the target's tokenizer.")
    rows: int = Field(default=_EVAL.tuning_rows, ge=1, description="Measure a random sample of this many prompts.")
    batch_size: int = Field(default=1, ge=1, description="The batch size that you will serve at.")
    batch_sizes: BatchSizes = Field(default=_EVAL.batch_sizes, description="Also time the target at these batch sizes.")


class TuneOptions(_PolicySearchOptions):
    drafter: Name = Field(description=_DRAFTER)
    target: Target = None
    rows: int = Field(
        default=24,
        ge=1,
        description="Choose policies on this many prompts. At most half of the prompts are used for that.",
    )
    timed_rows: int = Field(
        default=6, ge=0, description="Time each chosen policy on this many other prompts, raised to fill two batches."
    )
    batch_size: int = 1
    batch_sizes: BatchSizes = Field(
        default=_EVAL.batch_sizes, description="Find a policy for each of these batch sizes."
    )

    @model_validator(mode="after")
    def _has_batch_sizes(self) -> Self:
        if not self.batch_sizes or self.batch_size != 1:
            raise DraftsmithError("tune takes the sizes to tune for as --batch-sizes, such as 1,4,16.")
        return self


class ExportOptions(RuntimeOptions):
    drafter: Name = Field(description="A run's drafter, an export, or a drafter that another tool trained.")
    format: str = Field(description=f"The format to write: {', '.join(get_args(ExportFormat))}.")
    out: Path = Field(description="A new or empty folder for the export.")
    target: Target = None


class PublishOptions(Section):
    folder: Path = Field(description="A run's drafter or an export, or with --as-dataset, a corpus.")
    repo: str = Field(description="The repository on the Hugging Face Hub.")
    public: bool = Field(default=False, description="Let anyone see the repository. Default: it is private.")
    report: Path | None = Field(default=None, description="The report that the model card quotes. Default: the run's.")
    as_dataset: bool = Field(
        default=False, description="Upload a corpus, with its prompts and responses, as a dataset."
    )
    with_datastore: bool = Field(
        default=False, description="Upload the drafter's datastore too, from which its corpus's text can be recovered."
    )
    dry_run: bool = Field(default=False, description="Print the list of files and the card, and upload nothing.")
    trust_remote_code: bool = Field(
        default=False, description="Run the target repository's own code, if its config needs that."
    )
