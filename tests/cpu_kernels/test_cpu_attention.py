"""The tree attention kernel against a dense mask in fp64."""

import numpy as np
import pytest
import torch

from rllib_llm.cpu_kernels import CpuKernels
from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.prefix_tree import PrefixTree
from rllib_llm.modeling.tree_attention import TreeAttention

pytestmark = pytest.mark.usefixtures("build_kernels")
CPU = torch.device("cpu")
OPTIONS = AttentionOptions(1, None, None, CpuKernels())


def random_tree(rng):
    sequences = [rng.integers(50, size=rng.integers(1, 200))]
    for _ in range(rng.integers(8)):
        parent = sequences[rng.integers(len(sequences))]
        branch = rng.integers(50, size=rng.integers(1, 80))
        sequences.append(np.r_[parent[: rng.integers(len(parent) + 1)], branch])
    return PrefixTree.of(sequences)


def dense_attention(tree, nodes, query, key, value, options):
    visible = np.zeros((len(tree), len(tree)), bool)
    for path in tree.paths:
        for depth, node in enumerate(path):
            visible[node, path[: depth + 1][-(options.window or len(path)) :]] = True
    key, value = (tensor.repeat_interleave(len(query) // len(key), 0) for tensor in (key, value))
    scores = (query @ key.mT * options.scale).masked_fill(torch.tensor(~visible[nodes]), -torch.inf)
    return scores.softmax(-1) @ value


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_outputs_and_gradients_on_random_trees(each_vector_width, threads):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        tree, key_heads, size = random_tree(rng), rng.integers(1, 4), rng.choice([2, 20, 64, 80])
        nodes = np.flatnonzero(rng.random(len(tree)) < rng.choice([0.1, 1, 1]))
        nodes = np.union1d(nodes, [len(tree) - 1])
        heads = key_heads * rng.choice([1, 3, 7])
        options = AttentionOptions(size**-0.5, [None, None, 1, 70][seed % 4], None, CpuKernels())
        shapes = [(heads, len(nodes), size), *[(key_heads, len(tree), size)] * 2]
        exact = [torch.tensor(rng.normal(size=shape), requires_grad=True) for shape in shapes]
        inputs = [tensor.detach().float().requires_grad_() for tensor in exact]
        found = TreeAttention(tree, CPU, nodes)(*inputs, options)
        assert "TreeKernel" in found.grad_fn.name()
        expected = dense_attention(tree, nodes, *exact, options)
        torch.testing.assert_close(
            [found, *torch.autograd.grad(found.sin().sum(), inputs)],
            [expected, *torch.autograd.grad(expected.sin().sum(), exact)],
            atol=2e-5,
            rtol=2e-5,
            check_dtype=False,
        )


@pytest.mark.parametrize("offset", [-1000, 0, 1000])
def test_scores_far_from_zero_and_far_apart(offset):
    rng, options = np.random.default_rng(0), OPTIONS
    tree = random_tree(rng)
    query, key, value = torch.tensor(rng.integers(-9, 10, size=(3, 2, len(tree), 8))).double()
    query[..., 0], key[..., 0] = offset, 1
    found = TreeAttention(tree, CPU)(query.float(), key.float(), value.float(), options)
    expected = dense_attention(tree, np.arange(len(tree)), query, key, value, options)
    torch.testing.assert_close(found, expected.float(), atol=1e-5, rtol=0)


def test_a_key_that_is_not_a_number_shows_in_what_follows_it():
    query, key, value = torch.ones(3, 1, 100, 8)
    key[0, 70, 3] = torch.nan
    attention = TreeAttention(PrefixTree.of([np.arange(100)]), CPU)
    output = attention(query, key, value, OPTIONS)
    assert output[0, :70].allclose(torch.ones(())) and output[0, 70:].isnan().all()


def test_tensors_that_do_not_fit_the_tree_are_refused():
    attention = TreeAttention(PrefixTree.of([np.arange(5)]), CPU)
    with pytest.raises(ValueError, match="4 keys do not fit"):
        attention(torch.ones(1, 5, 8), *torch.ones(2, 1, 4, 8), OPTIONS)


def decoding_step(capacity=8, size=32, dtype=torch.float32, strided=False):
    inputs, zero = torch.ones(3, 1, 1, size), torch.zeros(1, dtype=torch.int64)
    contexts = torch.ones(2, 1, 1, capacity, size, dtype=dtype)
    replies = torch.ones(2, 1, 1, 1, size, 4).mT if strided else torch.ones(2, 1, 1, 1, 4, size)
    return CpuKernels().decode(inputs, [(contexts, replies, (zero, zero, zero + 5), 1)], OPTIONS)


def test_decoding_takes_only_what_c_can_read_safely():
    torch.testing.assert_close(decoding_step(), torch.ones(1, 1, 32))
    assert decoding_step(capacity=5) is None
    assert decoding_step(size=40) is None
    assert decoding_step(dtype=torch.bfloat16) is None
    with pytest.raises(ValueError, match="contiguous"):
        decoding_step(strided=True)


@pytest.mark.parametrize("group", [1, 2, 3, 4, 9])
def test_decoding_for_any_number_of_heads_that_share_their_keys(group, each_vector_width):
    torch.manual_seed(0)
    seats, context_length = torch.arange(2), torch.tensor([67])
    for length in (1, 6, 256, 259):
        query, new = 3 * torch.randn(2 * group, 2, 64), torch.randn(2, 2, 2, 64)
        contexts, replies = torch.randn(2, 1, 2, 72, 64), torch.randn(2, 1, 2, 2, length, 64)
        cohort = contexts, replies, (seats, seats, context_length), length
        found = CpuKernels().decode([query, *new], [cohort], AttentionOptions(0.1, None, None))
        torch.testing.assert_close(replies[:, 0, :, :, -1], new)
        for seat in seats:
            held = torch.cat([contexts[:, 0, :, :67], replies[:, 0, :, seat]], 2).double()
            key, value = held.repeat_interleave(group, 1)
            expected = (0.1 * query[:, seat, None].double() @ key.mT).softmax(-1) @ value
            torch.testing.assert_close(found[:, seat, None], expected.float())
