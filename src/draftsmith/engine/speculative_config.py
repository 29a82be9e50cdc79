"""From a `--policy` string to a policy and the verifier that is exact for it."""

import itertools
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from draftsmith.config.recipe import SamplingParams
from draftsmith.drafters.base import Drafter
from draftsmith.engine import verifiers
from draftsmith.engine.proposal import DraftSampling
from draftsmith.engine.proposers import (
    ChainProposer,
    DynamicTreeProposer,
    DySpecProposer,
    FixedTreeProposer,
    LookupGraftProposer,
    Path,
    Proposer,
)
from draftsmith.errors import DraftsmithError

logger = logging.getLogger(__name__)

MAX_NODES = 1024
NO_POLICY = "none"  # nothing is drafted

_NUMBER = r"[1-9]\d*"
_RANKS = r"\d+(\.\d+)*"
# For each kind: the pattern of its size, an example, and its options besides `verifier`.
_KINDS = {
    "chain": (_NUMBER, "chain:4", {"confidence", "risk", "lookup"}),
    "chains": (f"{_NUMBER}x{_NUMBER}", "chains:3x4", set()),
    "tree": (_NUMBER, "tree:32", {"depth", "width", "confidence", "lookup"}),
    "dyspec": (_NUMBER, "dyspec:16", {"depth", "lookup"}),
    "fixed": (f"{_NUMBER}(x{_NUMBER})+", "fixed:4x2x1", {"lookup"}),
    "paths": (f"{_RANKS}(/{_RANKS})*", "paths:0/1/0.0", {"lookup"}),
    "searched": (_NUMBER, "searched:16", {"depth", "lookup"}),
}
_OPTIONS = {
    **dict.fromkeys(("confidence", "risk"), (r"0?\.\d+|0", "a number from 0 to below 1")),
    "verifier": (
        "greedy|match|standard|block|rsd|kseq|typical",
        "greedy, match, standard, block, rsd, kseq or typical",
    ),
    **dict.fromkeys(("depth", "width", "lookup"), (_NUMBER, "a whole number from 1")),
}


@dataclass(frozen=True)
class PolicySpec:
    """`KIND:SIZE[,OPTION=VALUE]...`, which can be checked before any model loads."""

    kind: str
    size: str
    options: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "PolicySpec":
        shape, *settings = text.replace(" ", "").split(",")
        kind, _, size = shape.partition(":")
        if kind not in _KINDS or not re.fullmatch(_KINDS[kind][0], size):
            examples = ", ".join(example for _, example, _ in _KINDS.values())
            raise DraftsmithError(f"Cannot read the policy {text!r}. Write it like one of: {examples}.")
        options = {name: value for name, _, value in (setting.partition("=") for setting in settings)}
        for name, value in options.items():
            if name not in (allowed := {"verifier", *_KINDS[kind][2]}):
                raise DraftsmithError(f"Policy {text}: {kind} takes {', '.join(sorted(allowed))}; not {name!r}.")
            if not re.fullmatch(_OPTIONS[name][0], value):
                raise DraftsmithError(f"Policy {text}: {name} must be {_OPTIONS[name][1]}.")
        spec = cls(kind, size, options)
        if max(spec._nodes(), spec.option("width", 0)) + spec.option("lookup", 0) > MAX_NODES:
            raise DraftsmithError(f"Policy {text} is too large: a proposal holds at most {MAX_NODES} drafts.")
        if kind == "paths":
            _check_connected(spec.paths(), text)
        return spec

    def __str__(self) -> str:
        return ",".join([f"{self.kind}:{self.size}", *(f"{k}={v}" for k, v in self.options.items())])

    def option(self, name: str, default: int) -> int:
        return int(self.options.get(name, default))

    def without(self, *names: str) -> "PolicySpec":
        return replace(self, options={name: value for name, value in self.options.items() if name not in names})

    def numbers(self) -> list[int]:
        return [int(number) for number in self.size.split("x")]

    def paths(self) -> list[Path]:
        if self.kind == "paths":
            return [tuple(map(int, path.split("."))) for path in self.size.split("/")]
        ranks = [range(count) for count in self.numbers()]
        return [path for depth in range(len(ranks)) for path in itertools.product(*ranks[: depth + 1])]

    def _nodes(self) -> int:
        if self.kind == "paths":
            return self.size.count("/") + 1
        if self.kind == "fixed":
            return sum(itertools.accumulate(self.numbers(), lambda total, count: total * count))
        return math.prod(self.numbers())


@dataclass(frozen=True)
class SpeculativeConfig:
    sampling: SamplingParams
    policy: Proposer
    verify: verifiers.Verifier
    name: str  # the policy as it could be passed again
    verifier_name: str
    table: dict[int, "SpeculativeConfig"] = field(default_factory=dict)  # by the fewest live rows for which each holds

    @classmethod
    def following(cls, table: dict[int, "SpeculativeConfig"]) -> "SpeculativeConfig":
        name = format_schedule({rows: strategy.name for rows, strategy in table.items()})
        return replace(table[1], name=name, table=table) if len(table) > 1 else table[1]

    def at(self, rows: int) -> "SpeculativeConfig":
        return self.table[max(start for start in self.table if start <= rows)] if self.table else self

    @property
    def slots(self) -> int:
        return max(strategy.policy.slots for strategy in (self, *self.table.values()))

    @property
    def is_lossy(self) -> bool:
        return any(strategy.verify is verifiers.typical for strategy in (self, *self.table.values()))


def parse_schedule(text: str) -> dict[int, PolicySpec | None]:
    """`POLICY[+POLICY@ROWS]...`, where each holds from that many live rows on, and may be `none`."""
    table: dict[int, PolicySpec | None] = {}
    for entry in text.replace(" ", "").split("+"):
        policy, at, start = entry.partition("@")
        rows = int(start) if re.fullmatch(r"[0-9]{1,6}", start) else int(not at)
        if rows <= max(table, default=0) or (not table and rows != 1):
            raise DraftsmithError(
                f"Policy {text}: after the first, each needs a rising number of rows, as in tree:16+chain:2@4+none@16."
            )
        table[rows] = None if policy == NO_POLICY else PolicySpec.parse(policy)
    return table


def format_schedule(table: Mapping[int, str]) -> str:
    changes = (next(same) for _, same in itertools.groupby(table.items(), lambda entry: entry[1]))
    return "+".join(policy + f"@{rows}" * (rows > 1) for rows, policy in changes)


def autoregressive_config(sampling: SamplingParams) -> SpeculativeConfig:
    """Plain decoding is the proposal that holds only its root."""
    return _with_verifier(sampling, ChainProposer(0), NO_POLICY, None)


def speculative_config(
    spec: PolicySpec, drafter: Drafter | type[Drafter], sampling: SamplingParams
) -> SpeculativeConfig:
    """Drafts are sampled wherever that is exact and asked for, since sampled drafts are accepted more."""
    asked = spec.options.get("verifier")
    can_sample = drafter.has_probabilities and not sampling.greedy and "lookup" not in spec.options
    sampled = can_sample and asked not in ("match", "typical")
    confidence = float(spec.options.get("confidence", 0))
    if spec.kind in ("chains", "dyspec") and not drafter.has_probabilities:
        raise DraftsmithError(f"Policy {spec} needs probabilities, which {drafter.family} lacks. Use tree:N.")

    head = getattr(drafter, "acceptance_head", None) if "risk" in spec.options else None
    if "risk" in spec.options and not head:
        raise DraftsmithError(
            f"Policy {spec} needs an acceptance head, which this {drafter.family} drafter lacks. "
            "Use confidence=, or train one with --recipe specdec++."
        )

    def clamp(depth: int) -> int:
        if drafter.max_depth is None or depth <= drafter.max_depth:
            return depth
        logger.warning("Policy %s: this drafter reaches %d tokens ahead, so it stops there.", spec, drafter.max_depth)
        return drafter.max_depth

    policy: Proposer
    if spec.kind == "chain":
        choice, risk = DraftSampling.CHAIN if sampled else DraftSampling.RANKED, float(spec.options.get("risk", 1))
        policy = ChainProposer(clamp(int(spec.size)), choice, 1, confidence, risk, head)
    elif spec.kind == "chains":
        count, depth = spec.numbers()
        policy = ChainProposer(clamp(depth), DraftSampling.INDEPENDENT, count)
    elif spec.kind in ("tree", "dyspec"):
        nodes = int(spec.size)
        depth = clamp(min(nodes, spec.option("depth", default_depth(nodes, drafter))))
        if spec.kind == "tree":
            width = min(nodes, spec.option("width", min(10, math.isqrt(2 * nodes))))
            policy = DynamicTreeProposer(nodes, depth, width, confidence)
        else:
            policy = DySpecProposer(nodes, depth, DraftSampling.DISTINCT if sampled else DraftSampling.RANKED)
    else:
        depth = clamp(max(map(len, spec.paths())))
        paths = [path for path in spec.paths() if len(path) <= depth]
        policy = FixedTreeProposer(paths, DraftSampling.DISTINCT if sampled else DraftSampling.RANKED)
    if length := spec.option("lookup", 0):
        policy = LookupGraftProposer(policy, length)
    return _with_verifier(sampling, policy, str(spec), asked)


def default_depth(nodes: int, drafter: Drafter | type[Drafter]) -> int:
    return min(nodes, nodes.bit_length() + 1, drafter.max_depth or nodes)


def _with_verifier(sampling: SamplingParams, policy: Proposer, name: str, asked: str | None) -> SpeculativeConfig:
    if sampling.greedy:  # the limit of every rule as the temperature falls
        return SpeculativeConfig(sampling, policy, verifiers.greedy, name, "greedy")
    if asked == "typical":
        return SpeculativeConfig(sampling, policy, verifiers.typical, name, asked)
    exact = verifiers.EXACT[policy.choice]
    chosen = asked or next(iter(exact))
    if chosen not in exact:
        raise DraftsmithError(
            f"Policy {name}: its drafts are {policy.choice.value}, so verifier={chosen} would change the "
            f"output. Use {' or '.join(exact)}."
        )
    return SpeculativeConfig(sampling, policy, exact[chosen], name, chosen)


def _check_connected(paths: list[Path], text: str) -> None:
    known = {(), *paths}
    for path in paths:
        needed = (*path[:-1], path[-1] - 1) if path[-1] else path[:-1]
        if needed not in known:
            raise DraftsmithError(f"Policy {text}: add the path {'.'.join(map(str, needed))}, which another needs.")
