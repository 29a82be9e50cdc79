"""The schema of report.json. Its field names are the stored keys, which docs/reports.md explains."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

FORMAT_VERSION = 1
BUILT_IN_PROMPTS = "built-in (model-written)"  # stands in `prompts` in place of a path

Interval = tuple[float, float]
TokenSource = Literal["accepted", "corrected", "target"]


class Schema(BaseModel):
    # A later release may add keys without a new format version.
    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants")

    def to_dict(self) -> dict[str, Any]:
        """Return JSON's types, without the optional keys that were never set."""
        return self.model_dump(mode="json", exclude_unset=True)


@dataclass(frozen=True)
class PromptCounts:
    """The counts are summed over all turns of one prompt."""

    prompt_key: int
    category: str
    replies: int
    new_tokens: int
    rounds: int
    accepted: int
    judged: int
    drafted: int


@dataclass(frozen=True)
class BatchTiming:
    category: str | None  # None if the batch mixes categories
    prompts: int
    new_tokens: int
    seconds: float


class AcceptanceFigures(Schema):
    prompts: int
    replies: int
    new_tokens: int
    rounds: int
    accepted: int
    judged: int
    drafted: int
    accepted_length: float | None
    accepted_length_ci: Interval | None
    acceptance_rate: float | None
    wasted_drafts: float | None


class SpeedFigures(Schema):
    timed_prompts: int
    tokens_per_second: float | None
    baseline_tokens_per_second: float | None
    speedup: float | None
    speedup_ci: Interval | None


class Figures(SpeedFigures, AcceptanceFigures):
    """A figure is None if the counts cannot give it, such as a speed where nothing was timed."""


class PositionCounts(Schema):
    position: int
    judged: int
    accepted: int
    acceptance_rate: float


class CalibrationBin(Schema):
    drafts: int
    forecast: float
    accepted: float


class AcceptanceHeadFigures(Schema):
    drafts: int
    auc: float | None
    calibration_error: float
    calibration: list[CalibrationBin]


class EngineExecution(Schema):
    cuda_graphs: bool
    torch_compile: bool
    triton_attention: bool = False
    cpu_graphs: bool = False
    cpu_kernels: bool = False
    fallbacks: list[str]


class DrafterResult(Schema):
    family: str
    policy: str
    verifier: str
    lossy: bool
    overall: Figures
    by_category: dict[str, Figures]
    by_suite: dict[str, Figures] = {}
    by_position: list[PositionCounts]
    forecasts: AcceptanceHeadFigures | None
    warm_up_seconds: float | None
    execution: EngineExecution | None = None
    unfair_speedup: str | None = None
    by_prompt: list[PromptCounts] = Field(min_length=1)
    timings: list[BatchTiming]


class LengthGain(Schema):
    accepted_length_gain: float | None
    accepted_length_gain_ci: Interval | None


class RivalResult(DrafterResult, LengthGain):
    """The gain and the ratio are those of the report's own drafter over this rival."""

    speed_ratio: float | None = None
    speed_ratio_ci: Interval | None = None


class Identity(Schema):
    target: str
    target_revision: str
    drafter: str
    drafter_weights: str | None
    target_change: dict[str, float] | None
    prompts_in_corpus: int = 0
    template_keys: list[str] = []  # those with which the drafter's record changes every prompt
    engine: str = "draftsmith"  # the format that the run or the export is for
    served_chain: int | None = None  # the length that an export's command drafts, if any engine runs the drafter


class Settings(Schema):
    """The other keys of a recipe's `eval` section are stored beside these."""

    temperature: float
    top_p: float
    top_k: int
    max_new_tokens: int
    batch_size: int
    seed: int


class HardwareInfo(Schema):
    device: str
    dtype: str
    threads: int
    torch: str


class Versions(Schema):
    draftsmith: str
    transformers: str


class Conditions(Schema):
    prompts: list[str]
    prompts_are_heldout: bool = False  # from the training prompts, which `prompts` then names
    prompts_digest: str
    baseline_timings: list[BatchTiming]
    baseline_warm_up_seconds: float
    baseline_execution: EngineExecution | None = None
    untimed_reason: str | None = None
    ignored_settings: list[str] = []  # those of the target's generation config that were not applied
    settings: Settings
    hardware: HardwareInfo
    processes: int
    versions: Versions
    definitions: dict[str, str]


class Measurement(Conditions, DrafterResult, Identity):
    """A measurement is the part of a report that `compare` needs."""

    @model_validator(mode="after")
    def _timings_are_paired(self) -> Self:
        if self.timings and len(self.timings) != len(self.baseline_timings):
            raise ValueError("timings and baseline_timings differ in length")
        return self


class Difference(Schema):
    reply: int
    position: int
    logit_gap: float


class Exactness(Schema):
    checked: int
    identical: int
    ties: int
    mismatches: int
    differences: list[Difference]


class ProjectedSpeed(Schema):
    batch_size: int
    tokens_per_second: float
    baseline_tokens_per_second: float
    speedup: float


class RoundSeconds(Schema):
    verification: float
    drafting: float
    prefill: float  # spread over the rounds
    plain: float  # a step without a drafter


class Sample(Schema):
    prompt: str
    pieces: list[tuple[TokenSource, str]]


class StageResult(Schema):
    steps: int
    tokens: int
    skipped_steps: int
    seconds: float
    log: list[dict[str, Any]]
    fallbacks: list[str] = []


class Tuning(Schema):
    """A run chose these policies, for the drafter and for each rival."""

    fingerprint: str
    chosen: dict[str, str]
    tokens_per_second: dict[str, float]
    fallbacks: list[str] = []


class Scaling(Schema):
    """The gain in accepted length that twice the training is projected to bring."""

    tokens: int
    points: int  # the held-out measurements that were fitted
    doubling_gain: float
    doubling_gain_ci: Interval


class Versioned(Schema):
    format_version: int


class Report(Measurement, Versioned):
    policy_table: str | None
    lossless: Exactness
    chain: dict[str, AcceptanceFigures] = {}  # by the chain's length
    by_context_length: dict[str, AcceptanceFigures] = {}  # by a range of tokens, such as 256-511
    has_datastore: bool = False
    rivals: dict[str, RivalResult]
    by_batch_size: list[ProjectedSpeed]
    round_seconds: RoundSeconds | None
    samples: list[Sample]
    fallbacks: list[str] = []
    command: str = ""
    # Only the report of a run has these.
    corpus: dict[str, int] | None = None
    training: dict[str, StageResult] = {}
    tuning: Tuning | None = None
    scaling: Scaling | None = None
    fingerprint: str | None = None
