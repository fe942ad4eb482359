"""Finds out which fast paths are exact for a model, by comparing them with its own forward pass."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_llm.errors import first_line
from rllib_llm.modeling.attention import IMPLEMENTATION, AttentionOptions, UnsupportedAttention
from rllib_llm.modeling.head import apply_head
from rllib_llm.modeling.long_rope import rope_switch_of
from rllib_llm.modeling.mixers import Mixer, State, install_mixers, recurrent_modules
from rllib_llm.modeling.packing import tree_inputs
from rllib_llm.modeling.prefix_tree import PrefixTree
from rllib_llm.modeling.tree_attention import TreeAttention
from rllib_llm.modeling.tree_recurrence import TreeRecurrence

RELATIVE_TOLERANCE = 1e-4
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid"}
_LAYER_TYPES |= {"mlp", "moe"}


@torch.no_grad()
def head_is_separable(model: Any) -> bool:
    """Whether the model's logits are `apply_head` of its decoder's output."""
    seen = []

    def amplify(module: Any, inputs: Any, output: Any) -> None:
        seen.append(output[0].mul_(30))  # A soft cap shows only on large logits.

    hook = model.get_decoder().register_forward_hook(amplify)
    try:
        with without_gpu_kernels(model):
            expected = model(torch.arange(2, device=model.device)[None], use_cache=False).logits
        return _close(apply_head(model, seen[0]), expected)
    except Exception:  # Any surprise means that the model is not built the way we assume.
        return False
    finally:
        hook.remove()


@torch.no_grad()
def switch_to_tree_attention(model: Any) -> str | None:
    """Switches the model to our attention if that is exact. Otherwise returns why it is not."""
    config = model.config.get_text_config()
    if obstacle := _obstacle_in(config):
        return obstacle
    # Hybrids never declare it, because of their recurrent layers.
    if not model.is_backend_compatible() and not recurrent_modules(model):
        return "its attention cannot be replaced"
    decoder, own_implementation = model.get_decoder(), config._attn_implementation
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, 8))
    ids[1, :3] = ids[0, :3]
    try:
        with without_gpu_kernels(model):
            expected = decoder(input_ids=torch.from_numpy(ids).to(model.device), use_cache=False)[0]
            decoder.set_attn_implementation(IMPLEMENTATION)
            _check_tree(model, PrefixTree.of(list(ids)), install_mixers(decoder), expected)
    except Exception as error:  # Whatever goes wrong, the plain path is still right.
        decoder.set_attn_implementation(own_implementation)
        return first_line(error)
    return None


def _check_tree(model: Any, tree: PrefixTree, mixers: list[Mixer], expected: Tensor) -> None:
    attention, windows, layers = TreeAttention(tree, model.device), set(), []

    def watched(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        windows.add(options.window)
        layers.append(options.layer)
        return attention(query, key, value, options)

    def recurrence(mixer: Mixer, hidden: Tensor) -> Tensor:
        _examine(mixer, hidden[tree.paths[0]][None])
        on_tree = TreeRecurrence(tree.paths, model.device, mixer.resumes, least_saving=0)
        return on_tree(mixer, hidden)

    inputs = tree_inputs(tree.token_ids, tree.positions, watched, model.device)
    inputs |= {"recurrence": recurrence} if mixers else {}
    features = model.get_decoder()(**inputs, use_cache=False)[0][0]
    if not windows:
        raise UnsupportedAttention("it has no attention layer")
    if not _close(features[np.stack(tree.paths)], expected):
        raise UnsupportedAttention("its outputs on a tree differ from its plain ones")
    if _has_sliding_window(model.config.get_text_config()) and windows == {None}:
        raise UnsupportedAttention("it does not tell its attention the sliding window")
    model.attends_once_per_module = len(set(layers)) == len(layers)


def _examine(mixer: Mixer, hidden: Tensor) -> None:
    """Finds out whether it can go on from a state: by one token, which it must, and by several."""
    expected, state = mixer.run(hidden, None)
    mixer.empty_state = [torch.zeros_like(part, dtype=torch.float32) for part in state]

    def state_after(count: int) -> State:
        return mixer.run(hidden[:, :count], None)[1]

    # The two stock paths differ a little by themselves, where only one clamps the time step.
    if not _close(mixer.run(hidden[:, -1:], state_after(-1))[0], expected[:, -1:], 0.01):
        raise UnsupportedAttention("its recurrent layers keep a state of an unknown kind")
    # A state can fade too fast to be missed, but NaN does not fade.
    *others, last = state_after(3)
    spoiled = mixer.run(hidden[:, 3:], [*others, last * torch.nan])[0]
    mixer.resumes = bool(spoiled.isnan().any())


@contextmanager
def without_gpu_kernels(model: Any) -> Iterator[None]:
    """Probes run on the CPU, where the packages of fast recurrent kernels would refuse to."""
    names = vars(sys.modules[type(model.get_decoder()).__module__])
    wrapped = {
        name: function
        for name, function in (names.items() if recurrent_modules(model) else ())
        if inspect.isfunction(function) and hasattr(function, "__wrapped__")
    }
    names.update({name: inspect.unwrap(function) for name, function in wrapped.items()})
    try:
        yield
    finally:
        names.update(wrapped)


def _obstacle_in(config: Any) -> str | None:
    """What a short probe would miss, because it shows only on long inputs."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - _LAYER_TYPES:
        return f"it has {min(others)} layers"
    if rope_switch_of(config):
        return "its position encoding depends on the length of the input"
    return None


def _has_sliding_window(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(config, "sliding_window", None)) and "sliding_attention" in layer_types


def _close(actual: Tensor, expected: Tensor, tolerance: float = RELATIVE_TOLERANCE) -> bool:
    return actual.shape == expected.shape and bool(
        (actual - expected).abs().max() <= tolerance * expected.abs().max()
    )
