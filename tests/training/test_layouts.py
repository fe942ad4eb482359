"""Two learners in each layout, with trunks of any number and depth, against a single pass."""

import datetime
import os
import shutil

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from rllib_llm.engines.choice import torch_engine
from rllib_llm.errors import ConfigError
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec, inspect_model
from rllib_llm.rollout.chat import ChatFormat
from rllib_llm.training.optimizer import Optimizer
from rllib_llm.training.parallel import ParallelLayout
from rllib_llm.training.samples import gather
from rllib_llm.training.sharding import whole
from rllib_llm.training.update import UpdateHooks, Updater, UpdateReport, UpdateRequest
from tests.algorithms.helpers import tiny_config
from tests.architectures import save_architecture
from tests.families import FAMILIES, family_folder
from tests.modeling.test_images import PROMPTS, VISION_FAMILIES, request_for, sampled
from tests.plain import branching_sequences, stock_model
from tests.training.test_trunks import CHECKPOINTING, OBJECTIVE, WHOLE, one_step, samples_of

CPU = torch.device("cpu")
MODELS = [
    ("qwen3", {}),
    ("gemma2", CHECKPOINTING | {"lora_rank": 2}),
    ("qwen3_5_text", CHECKPOINTING),
    ("wide_llama", {}),
]
# Nested trunks beside a single one, beside none, and beside no work at all.
SHARES = [(slice(0, 7), slice(7, 9)), (slice(8, 9), slice(0, 8)), (slice(0, 9), slice(0, 0))]
ALL_TO_BOTH = [(slice(None),)]
GIB = 2**30


def placed(spec, layout):
    policy = load_policy(spec, mesh=layout.shard_mesh(CPU))
    layout.place(policy, CPU)
    return policy


def compare(spec, layout, sequences, budget=1, tolerance=1e-4):
    expected, scores, _ = one_step(load_policy(spec), sequences, WHOLE)
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    policy = placed(spec, layout)
    wrapped = policy if layout.is_sharded else DistributedDataParallel(policy)
    hooks = UpdateHooks(wrapped) if layout.is_sharded else UpdateHooks(wrapped, wrapped.no_sync)
    updater = Updater(policy, Optimizer(policy), layout, hooks)
    for share in SHARES if layout.data_size > 1 else ALL_TO_BOTH:
        samples = samples_of(sequences)
        own = samples[layout.own_share(share)]
        updater.score(policy, own, "scored", OBJECTIVE.temperature, budget)
        parts = scores.split([sequence.num_sampled for sequence in sequences])
        for sample, wanted in zip(samples, parts, strict=True):
            assert sample not in own or gather([sample], "scored").allclose(wanted, atol=tolerance)
        request = UpdateRequest([own], [None], OBJECTIVE, budget)
        updater.accumulate_gradients(request, 0, UpdateReport())
        found = {name: whole(w.grad) for name, w in policy.trainable_weights().items()}
        assert_close(found, expected, atol=tolerance * largest / 10, rtol=tolerance)
        policy.zero_grad()
    return policy


def check_layouts(rank, specs):
    for spec in specs:
        for is_sharded in (False, True):
            for sequence_size in (1, 2):
                layout = ParallelLayout(2, is_sharded, sequence_size, rank)
                compare(spec, layout, branching_sequences())


def check_families(rank, folders):
    """Read as shards, each has its own weights and takes its own path. Pictures can be split."""
    for name, folder in folders.items():
        policy, spec = load_policy(ModelSpec(folder)), ModelSpec(folder)
        sharded = placed(spec, ParallelLayout(2, True, rank=rank))
        found = {name: whole(weight) for name, weight in sharded.named_parameters()}
        assert_close(found, dict(policy.named_parameters()), atol=0, rtol=0)
        assert (sharded.plain_reason, sharded.vision.two_way_layers) == (
            policy.plain_reason,
            policy.vision.two_way_layers,
        )
        split, sequences = ParallelLayout(2, True, 2, rank), branching_sequences()
        if name in VISION_FAMILIES:
            chat = ChatFormat(inspect_model(folder))
            sequences = sampled(torch_engine(policy), [request_for(chat, *p) for p in PROMPTS])
        if policy.uses_tree:
            compare(spec, split, sequences, budget=None)
        else:
            with pytest.raises(ConfigError, match="needs the prefix tree"):
                placed(spec, split)


def check_bf16(rank, folder):
    for rank_of_lora in (0, 2):
        spec = ModelSpec(folder, rank_of_lora, precision="bf16")
        layout = ParallelLayout(2, True, 2, rank)
        policy = compare(spec, layout, branching_sequences(), WHOLE, tolerance=0.2)
        assert {weight.dtype for weight in policy.trainable_weights().values()} == {torch.float32}
        gathered = set()
        policy.model.get_decoder().layers[0].mlp.register_forward_pre_hook(
            lambda mlp, _, seen=gathered: seen.update(w.dtype for w in mlp.parameters())
        )
        policy(policy.pack(branching_sequences()), 1.0)
        assert gathered == {torch.bfloat16}


def check_odd_files(rank, specs):
    for spec in specs:
        sharded = placed(spec, ParallelLayout(2, True, rank=rank))
        found = {name: whole(weight) for name, weight in sharded.named_parameters()}
        assert_close(found, dict(load_policy(spec).named_parameters()), atol=0, rtol=0)


def odd_files(model, folder):
    """Heads that are stored although they are tied, and adapters with and without base weights."""
    for name, change in (("equal", 0), ("unequal", 1)):
        weights = load_file(shutil.copytree(model, folder / name) / "model.safetensors")
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["lm_head.weight"][-1] += change  # Only the second learner's shard differs.
        save_file(weights, folder / name / "model.safetensors")
        yield ModelSpec(str(folder / name))
    kinds = {"dora": {"use_dora": True}, "pissa": {"init_lora_weights": "pissa"}}
    for name, own in (kinds | {"saved": {"modules_to_save": ["down_proj"]}}).items():
        peft.get_peft_model(stock_model(model), peft.LoraConfig(**own)).save_pretrained(
            folder / name
        )
        yield ModelSpec(model, lora_adapter=str(folder / name))


def learn(rank, store, checks):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
    for check, given in checks:
        check(rank, given)
    dist.barrier()
    os._exit(0)  # Ending some hundred process groups one by one would take long.


@pytest.mark.slow
@pytest.mark.thorough
def test_each_layout_gives_the_gradient_of_one_learner(tmp_path, tmp_path_factory, tiny_model):
    """One test, since the processes take long to start."""
    specs = [ModelSpec(save_architecture(name, tmp_path_factory), **own) for name, own in MODELS]
    checks = [
        (check_layouts, specs),
        (check_families, {name: str(family_folder(name, tmp_path_factory)) for name in FAMILIES}),
        (check_bf16, specs[0].model_id),
        (check_odd_files, list(odd_files(tiny_model, tmp_path))),
    ]
    torch.multiprocessing.spawn(learn, (tmp_path / "store", checks), nprocs=2)


@pytest.mark.parametrize(
    ("learners", "state", "expected"),
    [(32, 120, 8), (32, 200, 16), (32, 520, 32), (24, 200, 24), (8, 1, 8)],
)
def test_shards_stay_on_the_fewest_nodes_that_have_room(learners, state, expected):
    layout = ParallelLayout(learners, is_sharded=True).within_nodes(8, state * GIB, 75 * GIB)
    assert (layout.shard_size, layout.num_copies) == (expected, learners // expected)


def test_a_size_that_cannot_be_split_is_refused_with_those_that_can(tiny_model):
    assert transformers.AutoConfig.from_pretrained(tiny_model).num_attention_heads == 4
    config = tiny_config(tiny_model, num_learners=6, sequence_parallel_size=3)
    with pytest.raises(ConfigError, match=r"the 4 attention heads .* it can be: 1, 2\.$"):
        config.build_algo()
