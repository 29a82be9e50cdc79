"""Seeded properties of trees: masks, positions and cache compaction, against walking the parents by hand."""

import random

import pytest
import tiny
import torch
from scripted import Scripted

from draftsmith.drafters.base import DecodeBatch, DrafterState, DraftOutput
from draftsmith.drafters.families.lookup import LookupSession
from draftsmith.drafters.tree import Tree
from draftsmith.engine.proposal import StepContext
from draftsmith.engine.proposers import ChainProposer, DynamicTreeProposer, DySpecProposer, LookupGraftProposer
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.language_model import causal_mask

ROWS = 3


def random_tree(rng):
    def draw(bound, width):
        return torch.tensor([[rng.randrange(bound) for _ in range(width)] for _ in range(ROWS)])

    tree = Tree.from_roots(draw(tiny.VOCAB, 1)[:, 0])
    for width in rng.choices([1, 2, 3], k=rng.randint(1, 6)):
        tree = tree.grow(draw(tiny.VOCAB, width), draw(tree.size, width), torch.ones(ROWS, width, dtype=torch.bool))
    return tree


def walk(tree, row, node):
    return [*walk(tree, row, int(tree.parents[row, node])), node] if node else [0]


def spelt(tree, row=0):
    live = [node for node in range(1, tree.size) if tree.live[row, node]]
    return sorted(tuple(tree.tokens[row, walk(tree, row, node)[1:]].tolist()) for node in live)


@pytest.mark.parametrize("seed", range(20))
def test_ancestors_and_paths_follow_the_parents(seed):
    tree = random_tree(random.Random(seed))
    for node in range(tree.size):
        path, count = tree.path_to(torch.full((ROWS,), node), tree.size)
        for row in range(ROWS):
            expected = walk(tree, row, node)
            assert tree.ancestors[row, node].nonzero()[:, 0].tolist() == expected
            assert path[row, : count[row]].tolist() == expected


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
def test_each_node_reads_as_its_own_path_and_compaction_keeps_one(name, seed):
    rng, model = random.Random(seed), tiny.wrap(tiny.architecture(name))
    texts = [[rng.randrange(tiny.VOCAB) for _ in range(rng.randint(1, 9))] for _ in range(ROWS)]
    cache, rows = KVCache(model.shapes, ROWS, 64), slice(0, ROWS)
    padded = torch.tensor([text + [0] * (9 - len(text)) for text in texts])
    model.step(cache, rows, 9, padded, torch.zeros(ROWS, dtype=torch.long), causal_mask(ROWS, 9, model.device))
    for _ in range(3):
        tree, start = random_tree(rng), torch.tensor([len(text) for text in texts])
        logits = model.logits(model.step(cache, rows, 64, tree.tokens, start, tree.ancestors)[0])
        for row, text in enumerate(texts):
            for node in range(tree.size):
                plain = model.plain_logits(text + tree.tokens[row, walk(tree, row, node)].tolist(), 1)
                torch.testing.assert_close(logits[row, node], plain[0], atol=1e-4, rtol=1e-4)
        ends = [rng.randrange(tree.size) for _ in texts]
        cache.keep_path(rows, start, tree.path_to(torch.tensor(ends), tree.size)[0])
        texts = [text + tree.tokens[row, walk(tree, row, ends[row])].tolist() for row, text in enumerate(texts)]


class Constant(DrafterState):
    def guess(self, context, tree, width, depth):
        return DraftOutput(torch.tensor([0.6, 0.3, 0.1]).log().expand(1, width, -1))


def propose(policy, session, history=(0,)):
    context = DecodeBatch(slice(0, 1), torch.tensor([[*history, *[0] * 16]]), torch.tensor([len(history) - 1]))
    return policy.propose(session, StepContext(context, tiny.GREEDY, None, static=False)).tree


def test_a_dynamic_tree_holds_the_likeliest_paths():
    # 0.6, 0.36, 0.3, 0.216, then 0.18 twice; 0.1296 and 0.108 are left out.
    likeliest = [(0,), (0, 0), (0, 0, 0), (0, 1), (1,), (1, 0)]
    assert spelt(propose(DynamicTreeProposer(6, 5, 3), Constant())) == likeliest
    assert spelt(propose(DynamicTreeProposer(20, 5, 3, confidence=0.15), Constant())) == likeliest


def test_the_slot_queue_fills_the_likeliest_slot():
    # The slots are worth 1, then 0.6 (under the first child), 0.4 (its sibling), 0.36 and 0.3.
    tree = propose(DySpecProposer(5, 5), Constant())
    assert (tree.parents[0, 1:].tolist(), tree.tokens[0, 1:].tolist()) == ([0, 1, 0, 2, 3], [0, 0, 1, 0, 0])


def test_a_chain_ends_with_its_first_unconfident_token():
    assert propose(ChainProposer(5, confidence=0.7), Constant()).size == 2
    assert propose(ChainProposer(5, confidence=0.5), Constant()).size == 6


def test_lookup_prefers_the_longest_match_and_proposes_nothing_without_one():
    history = [1, 2, 3, 4, 5, 9, 3, 7, 8, 1, 2, 3]
    assert max(spelt(propose(ChainProposer(3), LookupSession(), history))) == (4, 5, 9)
    assert spelt(propose(DynamicTreeProposer(2, 1, 2), LookupSession(), history)) == [(4,), (7,)]
    assert propose(ChainProposer(3), LookupSession(), [1, 2, 3]).size == 1


def test_merged_lookup_shares_the_nodes_that_the_drafter_has():
    history = [8, 1, 2, 3, 4, 8, 1]
    tree = propose(LookupGraftProposer(ChainProposer(2), 3), Scripted([*history, 2, 9], 10), history)
    assert (tree.size, spelt(tree)) == (5, [(2,), (2, 3), (2, 3, 4), (2, 9)])


def test_a_merged_lookup_chain_ends_where_it_becomes_unlikely():
    def grafted(history):
        return propose(LookupGraftProposer(ChainProposer(0), 4), None, history).tokens[0, 1:].tolist()

    # A match of n tokens is rated 3^n / (3^n + 10): 0.23, 0.47, 0.73, then 0.89.
    assert grafted([1, 2, 3, 4, 5, 6, 7, 1]) == [2]
    assert grafted([1, 2, 3, 4, 5, 6, 7, 1, 2]) == [3, 4, 5, 6]
