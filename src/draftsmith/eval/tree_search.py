"""The best fixed tree of N nodes, from a drafter's measured acceptance by depth and rank (Medusa, arXiv 2401.10774)."""

import heapq
import logging
from collections.abc import Sequence
from pathlib import Path as FilePath

from draftsmith.config import Sampling
from draftsmith.decode.engine import Engine
from draftsmith.decode.policies import Path
from draftsmith.decode.strategy import PolicySpec, choose_strategy, default_depth
from draftsmith.decode.turns import answer
from draftsmith.drafters.base import Drafter
from draftsmith.prompts import Conversation
from draftsmith.target.chat import Chat
from draftsmith.target.model import LanguageModel

logger = logging.getLogger(__name__)

_RANKS = 6
_REPLY_TOKENS = 64


def search_tree(
    spec: PolicySpec, target: LanguageModel, chat: Chat, drafter: Drafter, sampling: Sampling
) -> PolicySpec:
    """Turns `searched:N` into `paths:...`, on built-in prompts that no report uses."""
    nodes = int(spec.size)
    depth = min(nodes, spec.option("depth", default_depth(nodes, drafter)), drafter.max_depth or nodes)
    options = {name: value for name, value in spec.options.items() if name != "depth"}
    # A comb: at each depth every rank, under the path of first choices. It is drafted as the result will be.
    comb = [(*[0] * level, rank) for level in range(depth) for rank in range(min(_RANKS, nodes))]
    probe = _as_spec(comb, {"verifier": "match"} if "lookup" in options else options)
    lines = FilePath(__file__).with_name("calibration_prompts.txt").read_text(encoding="utf-8").splitlines()
    prompts = [Conversation([{"role": "user", "content": line}]) for line in lines if not line.startswith("#")]
    engine = Engine(target, chat.stop_ids, choose_strategy(probe, drafter, sampling), drafter, batch_size=len(prompts))
    answers = answer(engine, chat, prompts, range(len(prompts)), _REPLY_TOKENS)
    ends = [[(), *comb][counts.node] for (reply,) in answers for counts in reply.rounds]
    found = _as_spec(best_tree(acceptance_by_rank(ends, depth, min(_RANKS, nodes)), nodes), options)
    logger.info("Searched %d rounds. To skip the search, pass --policy %s", len(ends), found)
    return found


def acceptance_by_rank(ends: Sequence[Path], depth: int, ranks: int) -> list[list[float]]:
    """[depth][rank]: how often that rank was right, among rounds whose first choices were right until there."""
    rates: list[list[float]] = []
    for level in range(depth):
        arrived = [end for end in ends if end[:level] == (0,) * level]
        counts = [sum(end[level : level + 1] == (rank,) for end in arrived) for rank in range(ranks)]
        # Few rounds get deep, so each level leans a little on the one above.
        prior = rates[-1] if rates else [0.5**rank / 4 for rank in range(ranks)]
        rates.append([(count + 4 * guess) / (len(arrived) + 4) for count, guess in zip(counts, prior, strict=True)])
    # A rank cannot be drafted without those before it, and it is only noise that makes it look better.
    return [sorted(level, reverse=True) for level in rates]


def best_tree(rates: Sequence[Sequence[float]], nodes: int) -> list[Path]:
    """A node is worth the product of the rates on its path. No node beats its parent, so greed is optimal."""
    paths: list[Path] = []
    candidates: list[tuple[float, Path, float]] = [(-rates[0][0], (0,), 1.0)]
    while candidates and len(paths) < nodes:
        negated, path, parent_worth = heapq.heappop(candidates)
        paths.append(path)
        if (level := len(path)) < len(rates):
            heapq.heappush(candidates, (negated * rates[level][0], (*path, 0), -negated))
        if (rank := path[-1] + 1) < len(rates[level - 1]):
            heapq.heappush(candidates, (-parent_worth * rates[level - 1][rank], (*path[:-1], rank), parent_worth))
    return paths


def _as_spec(paths: Sequence[Path], options: dict[str, str]) -> PolicySpec:
    return PolicySpec("paths", "/".join(".".join(map(str, path)) for path in paths), options)
