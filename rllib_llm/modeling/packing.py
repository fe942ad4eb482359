"""Turns token sequences into model inputs: a prefix tree, or the plain padded rectangle."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rllib_llm.modeling.flex_attention import TILE, FlexTreeAttention
from rllib_llm.modeling.mixers import Mixer
from rllib_llm.modeling.picture_spans import keyed
from rllib_llm.modeling.prefix_tree import Ids, PrefixTree, common_prefix_length, sort_key
from rllib_llm.modeling.sequence_parallel import TokenShare
from rllib_llm.modeling.transfer import on_device
from rllib_llm.modeling.tree_attention import GPU_BLOCK_SIZE, TreeAttention
from rllib_llm.modeling.tree_recurrence import TreeRecurrence
from rllib_llm.modeling.trunk import Graft, GraftedAttention
from rllib_llm.modeling.vision import Vision
from rllib_llm.trajectory import TokenSequence

# A smaller tree is a single block, which the blockwise attention does in one call.
MIN_FLEX_TOKENS = GPU_BLOCK_SIZE


@dataclass(frozen=True)
class PackedBatch:
    """One micro-batch as the model takes it, with where to read its sampled tokens."""

    model_inputs: dict[str, Any]
    predictors: Ids
    """For each sampled token in turn, the flat input position whose output predicts it."""
    targets: Ids
    num_tokens: int
    num_attention_pairs: int
    graft: Graft | None = None
    """With one, positions count its trunks' tokens too, although the model is not given them."""
    share: TokenShare | None = None
    """Which of the tokens this learner computes, if it shares them with others."""


def input_ids_of(sequence: TokenSequence) -> Ids:
    """What the model reads, as keyed ids.

    Nothing is predicted from the last sampled token, so it and whatever follows are left out.
    """
    ids = keyed(sequence.token_ids, sequence.picture_spans)
    return ids[: np.flatnonzero(sequence.loss_mask)[-1]]


def prefix_of(sequence: TokenSequence, stop: int) -> TokenSequence:
    """For a trunk's pass. It predicts one token, so that it uses every weight, as FSDP expects."""
    spans = tuple(span for span in sequence.picture_spans if span.stop <= stop)
    is_last = np.arange(stop + 1) == stop
    return TokenSequence(sequence.token_ids[: stop + 1], is_last, np.zeros(1, np.float32), spans)


def split_by_budget(sequences: Sequence[Ids], budget: int, as_tree: bool) -> list[list[int]]:
    """Indices per micro-batch. Only a micro-batch of one sequence may exceed the budget."""
    key = sort_key if as_tree else len
    batches: list[list[int]] = []
    size = 0
    for index in sorted(range(len(sequences)), key=lambda i: key(sequences[i])):
        sequence = sequences[index]
        if batches and as_tree:
            size += len(sequence) - common_prefix_length(sequences[batches[-1][-1]], sequence)
        elif batches:
            size = len(sequence) * (len(batches[-1]) + 1)
        if batches and size <= budget:
            batches[-1].append(index)
        else:
            batches.append([index])
            size = len(sequence)
    return batches


def pack_tree(
    sequences: Sequence[TokenSequence],
    device: torch.device,
    vision: Vision,
    window: int | None,
    mixers: Sequence[Mixer],
    graft: Graft | None = None,
) -> PackedBatch:
    """`window` is that of the model's sliding layers, if it has any."""
    tree = PrefixTree.of([input_ids_of(sequence) for sequence in sequences])
    spans = [span for sequence in sequences for span in sequence.picture_spans]
    start = graft.start if graft else 0
    nodes = np.arange(start, len(tree))
    # For a single tile of queries, torch would compile another kernel.
    is_flex = device.type == "cuda" and len(tree) > MIN_FLEX_TOKENS and len(nodes) > TILE
    causal = (
        FlexTreeAttention(tree, device, window, start)
        if is_flex
        else TreeAttention(tree, device, nodes if start else None)
    )
    attention = vision.attention(causal, tree, nodes, spans)
    if graft:
        compiles = attention is causal and (is_flex or device.type == "cpu")
        attention = GraftedAttention(attention, graft, compiles)
    model_inputs = tree_inputs(tree.token_ids[start:], tree.positions[start:], attention, device)
    model_inputs |= vision.tree_inputs(tree, nodes, spans)
    if mixers:
        resumes = all(mixer.resumes for mixer in mixers)
        on_tree = TreeRecurrence([path[start:] - start for path in tree.paths], device, resumes)
        model_inputs["recurrence"] = functools.partial(graft.recur, on_tree) if graft else on_tree
    return _batch_of(sequences, model_inputs, tree.paths, tree.positions[start:], graft)


def pack_rows(
    sequences: Sequence[TokenSequence],
    device: torch.device,
    vision: Vision,
    rope_switch: int | None,
) -> PackedBatch:
    """A reply that crosses LongRoPE's switch gets a second row, for what was sampled before it."""
    rows = [input_ids_of(sequence) for sequence in sequences]
    crossing = [
        number
        for number, sequence in enumerate(sequences)
        if rope_switch and sequence.loss_mask.argmax() <= rope_switch < len(rows[number])
    ]
    rows += [rows[number][:rope_switch] for number in crossing]
    lengths = np.array([len(ids) for ids in rows])
    positions = np.tile(np.arange(lengths.max()), (len(rows), 1))
    real = positions < lengths[:, None]
    padded = np.zeros(real.shape, np.int64)
    padded[real] = np.concatenate(rows)
    paths = np.arange(padded.size).reshape(padded.shape)
    paths[crossing, :rope_switch] = paths[len(sequences) :, :rope_switch]
    given = {"input_ids": padded, "attention_mask": real.astype(np.int64)}
    given |= {"position_ids": positions * real} if rope_switch else {}
    spans = [span for sequence in sequences for span in sequence.picture_spans]
    model_inputs = {name: on_device(values, device) for name, values in given.items()}
    model_inputs |= vision.inputs(padded, spans)
    return _batch_of(sequences, model_inputs, list(paths[: len(sequences)]), positions.flatten())


def _batch_of(
    sequences: Sequence[TokenSequence],
    model_inputs: dict[str, Any],
    paths: Sequence[Ids],
    positions: Ids,
    graft: Graft | None = None,
) -> PackedBatch:
    predictors = [
        path[np.flatnonzero(sequence.loss_mask) - 1]
        for path, sequence in zip(paths, sequences, strict=True)
    ]
    return PackedBatch(
        model_inputs,
        predictors=np.concatenate(predictors),
        targets=np.concatenate([s.token_ids[s.loss_mask] for s in sequences]),
        num_tokens=len(positions),
        num_attention_pairs=int((positions + 1).sum()),
        graft=graft,
    )


def tree_inputs(
    token_ids: Ids, positions: Ids, attention: object, device: torch.device
) -> dict[str, Any]:
    return {
        "input_ids": on_device(token_ids, device)[None],
        "position_ids": on_device(positions, device)[None],
        "tree_attention": attention,
    }
