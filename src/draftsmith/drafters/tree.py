"""A batch of token trees. Every proposal is one: a chain is a tree, and so is the root alone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root, the newest emitted token. A parent comes before its children."""

    tokens: Tensor  # [rows, nodes]
    parents: Tensor  # [rows, nodes]; the root is its own parent
    ancestors: Tensor  # [rows, nodes, nodes]: is the column on the path to the row, itself included?
    live: Tensor  # [rows, nodes]: false on the padding that lets rows have trees of different sizes

    @classmethod
    def from_roots(cls, tokens: Tensor) -> "Tree":
        live = torch.ones_like(tokens, dtype=torch.bool)[:, None]
        return cls(tokens[:, None], torch.zeros_like(tokens)[:, None], live[..., None], live)

    @property
    def size(self) -> int:
        return self.tokens.shape[1]

    @property
    def depths(self) -> Tensor:
        return self.ancestors.sum(-1) - 1

    def grow(self, tokens: Tensor, parents: Tensor, live: Tensor) -> "Tree":
        """Adds nodes [rows, width] under existing ones."""
        rows, width = tokens.shape
        itself = torch.eye(width, dtype=torch.bool, device=tokens.device).expand(rows, -1, -1)
        lineage = torch.cat([batched_index(self.ancestors, parents), itself], 2)
        return Tree(
            torch.cat([self.tokens, tokens], 1),
            torch.cat([self.parents, parents], 1),
            torch.cat([F.pad(self.ancestors, (0, width)), lineage], 1),
            torch.cat([self.live, live & self.live.gather(1, parents)], 1),
        )

    def take(self, nodes: Tensor) -> "Tree":
        """The subtree of `nodes` [rows, count], in which each live node must follow its parent."""
        count = nodes.shape[1]
        order = torch.arange(count, device=nodes.device).expand_as(nodes)
        renumbered = torch.zeros_like(self.parents).scatter(1, nodes, order)
        return Tree(
            self.tokens.gather(1, nodes),
            renumbered.gather(1, self.parents.gather(1, nodes)),
            batched_index(self.ancestors, nodes).gather(2, nodes[:, None].expand(-1, count, -1)),
            self.live.gather(1, nodes),
        )

    def path_to(self, node: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The nodes from the root to `node` [rows], padded to [rows, length], and how many they are."""
        on_path = batched_index(self.ancestors, node)
        return argsort_true_first(on_path)[:, :length], on_path.sum(-1)


def batched_index(values: Tensor, index: Tensor) -> Tensor:
    """`values[row, index[row]]` for every row."""
    rows = torch.arange(len(index), device=index.device)
    return values[rows if index.ndim == 1 else rows[:, None], index]


def argsort_true_first(mask: Tensor) -> Tensor:
    """The columns of `mask` that are true, in order, then the rest."""
    return (~mask).byte().argsort(dim=-1, stable=True)
