"""What a CPU can check of the GPU's attention. tests/gpu has the rest."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rllib_llm.modeling import flex_attention
from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.flex_attention import TILE, FlexTreeAttention, tiles_of
from rllib_llm.modeling.prefix_tree import PrefixTree
from rllib_llm.modeling.tree_attention import TreeAttention

CPU = torch.device("cpu")
RUNS = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([1, 50, 128, 300])), min_size=1, max_size=3
)


@given(
    st.lists(RUNS, min_size=1, max_size=5),
    st.sampled_from([None, 5, 300]),
    st.sampled_from([0, 1, 127, 128, 200]),
)
def test_skipped_tiles_see_nothing_and_whole_ones_everything(sequences, window, start):
    branches = [[[2] * start, *([t] * n for t, n in runs)] for runs in sequences]
    tree = PrefixTree.of([np.concatenate(runs) for runs in branches])
    partial, whole = tiles_of(tree, window, start)
    visible = np.zeros((start + len(whole) * TILE, whole.shape[1] * TILE), bool)
    for path in tree.paths:
        distance = np.subtract.outer(*[np.arange(len(path))] * 2)
        visible[np.ix_(path, path)] = (distance >= 0) & (distance < (window or np.inf))
    by_tile = visible[start:].reshape(len(whole), TILE, -1, TILE)
    some, every = by_tile.any((1, 3)), by_tile.all((1, 3))
    assert (whole == every).all() and not (some & ~whole & ~partial).any()
    assert window or (partial == some & ~every).all()


@pytest.fixture
def uncompiled(monkeypatch):
    """Compiling for a CPU takes a minute and a C++ compiler."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    yield
    flex_attention._kernel.cache_clear()
    flex_attention.kernel_is_sound.cache_clear()


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("window", "softcap", "start"), [(None, None, 0), (40, 2.0, 140)])
def test_the_mask_gives_the_blockwise_result_and_a_failing_kernel_is_passed_over(
    uncompiled, caplog, window, softcap, start
):
    tree = PrefixTree.of([np.r_[:150, [branch] * 60] for branch in range(3)])
    options = AttentionOptions(0.3, window, softcap)
    torch.manual_seed(0)
    tensors = [torch.randn(heads, len(tree), 16) for heads in (4, 2, 2)]
    expected = TreeAttention(tree, CPU)(*tensors, options)
    tensors[0], expected = tensors[0][:, start:], expected[:, start:]
    attention = FlexTreeAttention(tree, CPU, start=start)
    torch.testing.assert_close(attention.attend(*tensors, options), expected, atol=1e-5, rtol=0)
    # It has no backward pass on a CPU, so here its check really fails.
    blockwise = TreeAttention(tree, CPU, np.arange(start, len(tree)))
    assert attention(*tensors, options).equal(blockwise(*tensors, options))
    assert "FlexAttention is not used" in caplog.text
