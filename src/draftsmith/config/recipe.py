"""The recipe schema. Every key is declared here, with its range; an unknown key is an error."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from draftsmith.config.budget import budget_seconds
from draftsmith.config.prompt_source import PromptSource
from draftsmith.errors import DraftsmithError

Objective = Literal["forward_kl", "reverse_kl", "jsd", "tvd", "hard_labels", "lk_likelihood", "lk_hybrid"]
ExportFormat = Literal["draftsmith", "transformers", "vllm", "sglang", "speculators", "gguf", "openvino"]
Positive = Annotated[float, Field(gt=0)]
BY_BUDGET: Final = "budget"
Minutes = Positive | Literal["budget"]  # the latter is this phase's share of the run's budget
TRAINING_LIMITS = ("epochs", "max_steps", "minutes")
BatchSizes = list[Annotated[int, Field(ge=1, le=4096)]]

ENGINE_NAMES: dict[ExportFormat, str] = {
    "draftsmith": "Draftsmith",
    "transformers": "transformers",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "speculators": "vLLM",
    "gguf": "llama.cpp",
    "openvino": "OpenVINO GenAI",
}

_LARGEST = 10**12
_MAY_BE_LARGE = ("seed", "learning_rate", "max_grad_norm", "max_position_embeddings", "text_tokens")


def _as_sources(value: Any) -> Any:
    """Accept one source in place of a list, and a bare path in place of a source."""
    if value is None or value == "":
        return []
    sources = []
    for entry in value if isinstance(value, Sequence) and not isinstance(value, str) else [value]:
        source = {"path": entry} if isinstance(entry, str | os.PathLike) else entry
        if isinstance(source, Mapping) and isinstance(source.get("path"), os.PathLike):
            source = {**source, "path": os.fspath(source["path"])}
        sources.append(source)
    return sources


Sources = Annotated[list[PromptSource], BeforeValidator(_as_sources)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, content: Any) -> Any:
        """In YAML, a section whose keys are all commented out is null."""
        return {} if content is None else content

    @field_validator("*")
    @classmethod
    def _is_not_absurd(cls, value: Any, info: ValidationInfo) -> Any:
        """Sizes are multiplied with each other, and must still fit a tensor's index. Names go into JSON and to Rust."""
        if isinstance(value, int | float) and abs(value) > _LARGEST and info.field_name not in _MAY_BE_LARGE:
            raise ValueError(f"it should be at most {_LARGEST:.0e}")
        if isinstance(value, str | Path) and re.search("[\ud800-\udfff]", str(value)):
            raise ValueError("it has bytes that are not UTF-8. Retype it, or rename the file")
        return value

    def recorded_values(self, exclude: Set[str] = frozenset()) -> dict[str, Any]:
        """Return the values that a run records and fingerprints.

        A recipe from `load_recipe` has every key set. That of an older run leaves the keys of later releases unset,
        so that they change none of its fingerprints.
        """
        return self.model_dump(exclude=set(exclude), exclude_unset=True)


class RuntimeSettings(Section):
    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|cuda(:\d+)?|spread)$",
        description="cpu, cuda, cuda:N, or spread to split the target's layers over all GPUs, as "
        "device_map='auto' does. auto is a GPU if there is one.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="float32, bfloat16 or float16. auto is bfloat16 where the hardware supports it."
    )
    threads: int | None = Field(
        default=None, ge=1, le=4096, description="The number of CPU threads. Default: one per core."
    )
    compile: bool | None = None
    graphs: bool = True
    shard_target: bool | None = None
    trust_remote_code: bool = Field(default=False, description="Run the Python code that a model repository brings.")
    allow_pickle: bool = Field(default=False, description="Load pickled weights (.bin), which can run code.")


class SamplingParams(Section):
    temperature: float = Field(default=0.0, ge=0, description="The sampling temperature. 0 is greedy decoding.")
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Sample from the likeliest tokens whose probabilities add up to this."
    )
    top_k: int = Field(default=0, ge=0, description="Sample from this many of the likeliest tokens. 0 is all.")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0


GREEDY = SamplingParams()


class TemplateSettings(Section):
    system: str | None = None
    options: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}


class DecodingSettings(SamplingParams):
    max_new_tokens: int = Field(default=128, ge=1, description="The most tokens to generate for a response.")
    batch_size: int = Field(default=1, ge=1, description="The number of sequences that are decoded together.")
    policy: str | None = Field(
        default=None,
        description="What the drafter proposes in each round: chain:4 is four tokens in a row, and tree:32 a tree of "
        "32; docs/decoding.md has the rest. Default: the policy that is stored with the drafter, or its family's.",
    )


def _as_api_base(url: str) -> str:
    if "@" in url or "?" in url:
        # Not a ValueError, whose message would repeat the secret.
        raise DraftsmithError("A server's address must hold no key. Put that in DRAFTSMITH_SERVER_KEY.")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should look like http://localhost:8000/v1")
    url = url.rstrip("/")
    return url if parts.path.strip("/") else f"{url}/v1"


ServerUrl = Annotated[str, AfterValidator(_as_api_base)]
Folder = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    Field(min_length=1),
    AfterValidator(os.path.expanduser),
]


class ServerSettings(Section):
    url: ServerUrl
    model: str | None = None
    concurrency: int = Field(default=64, ge=1)
    timeout: Positive = 600
    retries: int = Field(default=8, ge=0)
    shared_storage_path: Folder | None = None


class CorpusSettings(SamplingParams):
    prompts: Sources = []
    rows: int = Field(default=1024, ge=1)
    temperature: float = Field(default=1.0, ge=0)
    max_new_tokens: int = Field(default=256, ge=1)
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    more_prompts: bool = False
    varied_prompts: bool = False
    given_answers: float = Field(default=0.0, ge=0, le=1)
    batch_size: int = Field(default=128, ge=1)
    shard_rows: int = Field(default=512, ge=1)
    minutes: Minutes | None = None
    keep_states_gb: float = Field(default=0.0, ge=0)
    server: ServerSettings | None = None


class LoraSettings(Section):
    rank: int = Field(default=16, ge=1)
    alpha: int = Field(default=32, ge=1)
    modules: list[str] | Literal["all-linear"] = "all-linear"


class DrafterSettings(Section):
    """A key that is not set takes the family's default."""

    family: str | None = None
    lora: LoraSettings | None = None
    depth: int | None = Field(default=None, ge=1, le=64)
    layers: int | None = Field(default=None, ge=1, le=256)
    vocab_size: int | None = Field(default=None, ge=2)
    train_head: bool | None = None
    feature_layers: list[int] | None = Field(default=None, min_length=1)
    exit_layer: int | None = None
    prefix_attention: bool | None = None
    wired: bool | None = None
    width: int | None = Field(default=None, ge=1)
    mlp_width: int | None = Field(default=None, ge=1)
    key_value_heads: int | None = Field(default=None, ge=1)
    anchors: int | None = Field(default=None, ge=1)
    markov_rank: int | None = Field(default=None, ge=1)
    selector_rank: int | None = Field(default=None, ge=1)
    sliding_window: int | None = Field(default=None, ge=16)
    rope_theta: Positive | None = None
    fc_norm: bool | None = None
    norm_output: bool | None = None
    train_experts: bool | None = None


class TrainSettings(Section):
    part: Literal["drafter", "drafter_and_target", "acceptance_head"] = "drafter"
    start_from: str | None = None
    objective: Objective | Annotated[dict[Objective, Positive], Field(min_length=1)] = "forward_kl"
    jsd_weight: float = Field(default=0.5, gt=0, lt=1)
    lk_decay: Positive = 3.0
    depth_decay: float = Field(default=0.8, gt=0, le=1)
    dpace: bool = False
    markov_lr_scale: Positive = 1.0
    vocab_size: int | None = Field(default=None, ge=2)
    responses: Literal["all", "given", "generated"] = "all"
    unroll_after: float = Field(default=0.0, ge=0, lt=1)
    self_distillation: Positive = 5.0
    forecast: Literal["sampled", "greedy"] = "sampled"
    rejection_weight: Positive = 6.0
    true_tokens: float = Field(default=0.15, ge=0, lt=1)
    online: bool = False
    text: str | None = None
    text_column: str = "text"
    text_tokens: int = Field(default=1_000_000, ge=2)
    text_row_tokens: int = Field(default=512, ge=2)
    on_policy: float = Field(default=0.0, ge=0, le=1)
    reference: str | None = None
    keep: float = Field(default=0.4, gt=0, le=1)
    epochs: float = Field(default=1.0, gt=0)
    max_steps: int | None = Field(default=None, ge=1)
    minutes: Minutes | None = None
    batch_rows: int = Field(default=8, ge=1)
    micro_batch_rows: int = Field(default=8, ge=1)
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = Field(default=1e-4, gt=0)
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: float = Field(default=0.05, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    gradient_checkpointing: bool = False
    heldout_rows: int = Field(default=32, ge=0)
    eval_steps: int = Field(default=100, ge=1)
    log_steps: int = Field(default=10, ge=1)
    save_steps: int = Field(default=100, ge=1)
    trackers: list[str] = []


class EvalSettings(DecodingSettings):
    prompts: Sources = []
    rows: int | None = Field(default=None, ge=1)
    timed_rows: int = Field(default=12, ge=0)
    untimed_batch_size: int = Field(default=32, ge=1)
    candidates: list[str] = []
    rivals: dict[str, Annotated[list[str], Field(min_length=1)]] = {}
    tuning_rows: int = Field(default=12, ge=1)
    batch_sizes: BatchSizes = [1, 4, 16]
    keep_text: bool = True

    @property
    def policies(self) -> list[str]:
        """Return the policies that a run chooses the drafter's own from."""
        return [self.policy] if self.policy else self.candidates


class Recipe(Section):
    format_version: Literal[1] = 1
    name: str = Field(pattern=r"^\w[\w+.-]*$")
    description: str | None = None
    target: str
    draft: str | None = None
    engine: ExportFormat = "draftsmith"
    budget: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)
    runtime: RuntimeSettings = RuntimeSettings()
    template: TemplateSettings = TemplateSettings()
    drafter: DrafterSettings = DrafterSettings()
    corpus: CorpusSettings = CorpusSettings()
    train: TrainSettings = TrainSettings()
    stages: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], TrainSettings] = Field(
        default={"draft": TrainSettings()}, min_length=1
    )
    eval: EvalSettings = EvalSettings()

    @field_validator("budget", mode="before")
    @classmethod
    def _is_a_time(cls, budget: Any) -> Any:
        if budget is not None:
            budget_seconds(str(budget))
        return budget

    def stage(self, name: str) -> TrainSettings:
        """Return the `train` section, overridden by the keys that the stage states."""
        return self.train.model_copy(update=self.stages[name].model_dump(exclude_unset=True))

    @property
    def stage_settings(self) -> dict[str, TrainSettings]:
        return {name: self.stage(name) for name in self.stages}

    @property
    def last_stage(self) -> TrainSettings:
        return list(self.stage_settings.values())[-1]

    @property
    def needs_budget(self) -> bool:
        return BY_BUDGET in (self.corpus.minutes, *(each.minutes for each in self.stage_settings.values()))

    @property
    def trained_parts(self) -> set[str]:
        return {stage.part for stage in self.stage_settings.values()}

    @property
    def has_served_target(self) -> bool:
        """Return whether the server gives the target's hidden states too, so that no layer of it is loaded."""
        return bool(self.corpus.server and self.corpus.server.shared_storage_path)

    @property
    def is_online(self) -> bool:
        return any(stage.online for stage in self.stage_settings.values())

    @model_validator(mode="after")
    def _stages_lead_to_the_last(self) -> Self:
        names = list(self.stages)
        used = set()
        for index, name in enumerate(names):
            for key in ("reference", "start_from"):
                earlier = getattr(self.stage(name), key)
                used.add(earlier)
                if earlier not in (None, *names[:index]):
                    raise ValueError(f"stages.{name}.{key} is {earlier!r}, which is not an earlier stage")
        if unused := set(names[:-1]) - used:
            raise ValueError(f"stages.{min(unused)} would go unused: no later stage starts from it or refers to it")
        return self

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for name, stage in self.stage_settings.items():
            before = self.stage(stage.start_from).part if stage.start_from else None
            is_plain = stage.part == "drafter" and not (stage.reference or stage.on_policy)
            if stage.text and not (is_plain and stage.objective == "hard_labels"):
                raise ValueError(
                    f"stages.{name} reads plain text, which has no teacher: set only objective: hard_labels"
                )
            if stage.online and not (is_plain and len(self.stages) == 1 and not stage.text):
                raise ValueError(f"stages.{name} is online, so it must be the only stage, and train just the drafter")
            if before == "acceptance_head" or (before == "drafter_and_target" and stage.part != before):
                raise ValueError(f"stages.{name} cannot start from a stage whose part is {before}")
        if self.corpus.server and self.is_online:
            raise ValueError("an online stage decodes with the target in this process: leave out corpus.server")
        if self.corpus.server and self.corpus.minutes:
            raise ValueError("corpus.server writes a fixed number of rows: set corpus.minutes to null, or leave it out")
        if self.needs_budget and not self.budget:
            raise ValueError("minutes is budget, and the recipe has none: pass --budget")
        if taken := set(self.eval.rivals) & {"", "drafter", "lookup", "untrained", "undistilled", "frozen"}:
            raise ValueError(f"eval.rivals.{min(taken)} takes a name that reports use already: choose another")
        return self
