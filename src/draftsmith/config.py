"""The recipe schema. Every key is declared here, with its range; an unknown key is an error."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from draftsmith.prompts import Source

Objective = Literal["forward_kl", "reverse_kl", "jsd", "tvd", "hard_labels"]


def _as_sources(value: Any) -> Any:
    """Lets a recipe write a bare path where it needs no options."""
    entries = value if isinstance(value, list | tuple) else [value]
    return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]


Sources = Annotated[list[Source], BeforeValidator(_as_sources)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, content: Any) -> Any:
        """In YAML, a section whose keys are all commented out is null."""
        return {} if content is None else content


class Runtime(Section):
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?|spread)$")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    threads: int | None = Field(default=None, ge=1)
    compile: bool | None = None
    graphs: bool = True
    trust_remote_code: bool = False
    allow_pickle: bool = False


class Sampling(Section):
    temperature: float = Field(default=0.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0


class Template(Section):
    system: str | None = None
    options: dict[str, Any] = {}


class Decoding(Sampling):
    max_new_tokens: int = Field(default=128, ge=1)
    batch_size: int = Field(default=1, ge=1)
    policy: str | None = None


class CorpusSettings(Sampling):
    prompts: Sources = []
    rows: int = Field(default=1024, ge=1)
    temperature: float = Field(default=1.0, ge=0)
    max_new_tokens: int = Field(default=256, ge=1)
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    given_answers: float = Field(default=0.0, ge=0, le=1)
    batch_size: int = Field(default=128, ge=1)
    shard_rows: int = Field(default=512, ge=1)


class Lora(Section):
    rank: int = Field(default=16, ge=1)
    alpha: int = Field(default=32, ge=1)
    modules: list[str] | Literal["all-linear"] = "all-linear"


class DrafterSettings(Section):
    family: str = "standalone"
    lora: Lora | None = None


class TrainSettings(Section):
    objective: Objective = "forward_kl"
    jsd_weight: float = Field(default=0.5, gt=0, lt=1)
    on_policy: float = Field(default=0.0, ge=0, le=1)
    reference: str | None = None
    keep: float = Field(default=0.4, gt=0, le=1)
    epochs: float = Field(default=1.0, gt=0)
    max_steps: int | None = Field(default=None, ge=1)
    batch_rows: int = Field(default=8, ge=1)
    micro_batch_rows: int = Field(default=8, ge=1)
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


class EvalSettings(Decoding):
    prompts: Sources = []
    rows: int | None = Field(default=None, ge=1)
    timed_rows: int = Field(default=12, ge=0)
    untimed_batch_size: int = Field(default=32, ge=1)


class Recipe(Section):
    format_version: Literal[1] = 1
    name: str = Field(pattern=r"^\w[\w+.-]*$")
    description: str | None = None
    target: str
    draft: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)
    runtime: Runtime = Runtime()
    template: Template = Template()
    drafter: DrafterSettings = DrafterSettings()
    corpus: CorpusSettings = CorpusSettings()
    train: TrainSettings = TrainSettings()
    stages: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], TrainSettings] = Field(
        default={"draft": TrainSettings()}, min_length=1
    )
    eval: EvalSettings = EvalSettings()

    def stage(self, name: str) -> TrainSettings:
        """`train`, with the keys that this stage states on top."""
        return self.train.model_copy(update=self.stages[name].model_dump(exclude_unset=True))

    @model_validator(mode="after")
    def _stages_lead_to_the_last(self) -> Self:
        names = list(self.stages)
        for index, name in enumerate(names):
            if (reference := self.stage(name).reference) not in (None, *names[:index]):
                raise ValueError(f"stages.{name}.reference is {reference!r}, which is not an earlier stage")
        if unused := set(names[:-1]) - {self.stage(name).reference for name in names}:
            raise ValueError(f"stages.{min(unused)} would go unused: only the last stage and references count")
        return self
