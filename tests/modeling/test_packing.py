import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rllib_llm.modeling import logprobs
from rllib_llm.modeling.packing import split_by_budget
from rllib_llm.modeling.prefix_tree import PrefixTree
from rllib_llm.modeling.tree_attention import TreeAttention

# 255 and 256 sort differently as bytes of either order.
SEQUENCES = st.lists(
    st.lists(st.sampled_from([0, 255, 256]), min_size=1, max_size=8).map(np.array),
    min_size=1,
    max_size=12,
)


def distinct_prefixes(sequences):
    return {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}


@given(SEQUENCES)
def test_a_tree_holds_each_prefix_once_and_spells_every_sequence(sequences):
    tree = PrefixTree.of(sequences)
    assert len(tree) == len(distinct_prefixes(sequences))
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tree.token_ids[path].tolist() == ids.tolist()
        assert tree.positions[path].tolist() == list(range(len(ids)))


@given(SEQUENCES)
def test_a_node_sees_its_ancestors_and_nothing_else(sequences):
    tree = PrefixTree.of(sequences)
    for path in tree.paths:
        for depth, node in enumerate(path):
            seen = [other for other in range(node + 1) if node < tree.subtree_ends[other]]
            assert seen == path[: depth + 1].tolist()


@given(SEQUENCES, st.integers(1, 30), st.booleans())
def test_only_a_lone_sequence_exceeds_the_budget(sequences, budget, as_tree):
    batches = split_by_budget(sequences, budget, as_tree)
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
    for batch in batches:
        part = [sequences[index] for index in batch]
        size = len(distinct_prefixes(part)) if as_tree else len(part) * max(map(len, part))
        assert size <= budget or len(batch) == 1


@given(SEQUENCES)
def test_what_fits_the_budget_is_not_split(sequences):
    assert len(split_by_budget(sequences, len(distinct_prefixes(sequences)), as_tree=True)) == 1


def test_attention_cost_is_linear_in_the_number_of_branches():
    def pairs(branches):
        tree = PrefixTree.of([np.array([0] * 50 + [b + 1] * 64) for b in range(branches)])
        blocks = TreeAttention(tree, torch.device("cpu")).blocks
        return sum(len(block.query_nodes) * len(block.key_nodes) for block in blocks)

    assert pairs(200) < 10.5 * pairs(20)


def test_memory_does_not_hold_tokens_times_vocabulary():
    tokens, vocabulary = 600, 150_000
    head, features = torch.nn.Linear(4, vocabulary), torch.randn(tokens, 4, requires_grad=True)
    kept = []

    def keep(tensor):
        kept.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        ids = np.arange(tokens)
        chosen, _ = logprobs.chunked_logprobs(head, features, ids, ids, vocabulary, 1.0)
    assert sum(kept) < 1.1 * logprobs.CPU_LOGITS_PER_CHUNK < tokens * vocabulary / 4
    torch.testing.assert_close(chosen[:5], head(features[:5]).log_softmax(-1).diagonal())
