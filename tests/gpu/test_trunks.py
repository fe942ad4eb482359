"""A prompt that several micro-batches share, and the default budget. CPU cases check the tests."""

import numpy as np
import pytest
import torch

from rllib_llm.modeling.flex_attention import FlexTreeAttention
from rllib_llm.slowdowns import SLOWDOWNS
from rllib_llm.training.budget import DeviceShare, TokenBudget
from rllib_llm.training.memory import LearnerMemory, ModelSizes
from rllib_llm.training.objective import Objective
from rllib_llm.training.optimizer import Optimizer
from rllib_llm.training.parallel import ParallelLayout
from rllib_llm.training.samples import Sample, gather
from rllib_llm.training.update import Updater, UpdateReport, UpdateRequest
from tests.gpu.helpers import needs_gpu, on_both, policy_on
from tests.gpu.test_update import GEMMA
from tests.plain import gradients, plain_outputs, sequence_of, stock_model
from tests.tiny import save_tiny_model

COMPILED, CHECKPOINTING = {"compile_layers": True}, {"activation_checkpointing": True}


def group_of(prompt_length, reply_lengths):
    rng = np.random.default_rng(0)
    prompt = rng.integers(4, 40, prompt_length).tolist()
    return [
        Sample(sequence_of(prompt, [4 + n, *rng.integers(4, 9, size - 1)]), 0, {}, 1e-3)
        for n, size in enumerate(reply_lengths)
    ]


def accumulate(policy, samples, budget):
    for sample in samples:
        sample.per_token["advantages"] = np.ones(sample.sequence.num_sampled, np.float32)
    report, request = UpdateReport(), UpdateRequest([samples], [None], Objective(), budget)
    Updater(policy, Optimizer(policy)).accumulate_gradients(request, 0, report)
    return report.sums


def assert_gives_the_stock_gradient(policy, folder, extra=0):
    """On a GPU the trunk and the two longer replies take FlexAttention, and the short one not."""
    samples, kinds = group_of(1300 + extra, [400 + extra, 700 + extra, 20]), []
    stock = stock_model(folder)
    expected = plain_outputs(stock, [sample.sequence for sample in samples])[0]
    (-1e-3 * expected.sum()).backward()
    Updater(policy, Optimizer(policy)).score(policy, samples, "scored", 1.0, 512)
    with policy.register_forward_pre_hook(
        lambda _, given: kinds.append(type(given[0].model_inputs["tree_attention"].attention))
    ):
        sums = accumulate(policy, samples, 512)
    assert sums["packed_tokens"] == 2417 + 3 * extra
    assert kinds.count(FlexTreeAttention) == 3 * (policy.device.type == "cuda")
    for name in ("scored", "old_logprobs"):
        assert (gather(samples, name) - expected).abs().mean() < 0.02
    ours = gradients(policy.model)
    for name, gradient in gradients(stock).items():
        assert (ours[name].cpu() - gradient).norm() < 0.1 * gradient.norm(), name


@on_both
def test_a_trunk_gives_the_stock_models_gradient(model, device):
    precision = "bf16" if device == "cuda" else "fp32"
    assert_gives_the_stock_gradient(policy_on(device, model, precision=precision), model)


@needs_gpu
@pytest.mark.parametrize("options", [CHECKPOINTING, COMPILED, COMPILED | CHECKPOINTING], ids=str)
def test_trunks_of_other_lengths_compile_nothing(model, options):
    policy = policy_on("cuda", model, precision="bf16", **options)
    assert_gives_the_stock_gradient(policy, model)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_gives_the_stock_gradient(policy, model, extra=333)


@needs_gpu
def test_windows_and_soft_caps(tmp_path):
    folder = save_tiny_model(tmp_path, "gemma2", hidden_size=128, initializer_range=0.05, **GEMMA)
    assert_gives_the_stock_gradient(policy_on("cuda", folder, precision="bf16"), folder)


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
    return save_tiny_model(tmp_path_factory.mktemp("deep"), initializer_range=0.02, **sizes)


@needs_gpu
@pytest.mark.parametrize("options", [{}, CHECKPOINTING, {"lora_rank": 8}], ids=str)
def test_memory_is_that_of_one_sequence_and_near_the_estimate(deep_model, options):
    policy = policy_on("cuda", deep_model, precision="bf16", **options)
    peaks = {}
    for budget in (4096, 4096, None):  # The first also compiles.
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        sums = accumulate(policy, group_of(8000, [2000] * 8), budget)
        peaks[budget] = torch.cuda.max_memory_allocated() - before
        assert sums["packed_tokens"] < 0.35 * sums["unpacked_tokens"]
    memory = LearnerMemory(ModelSizes.of(policy.model), policy.spec, ParallelLayout(), None)
    ratio = peaks[None] / (24_000 * memory.activations_per_token)
    print(f"peaks {peaks}, {ratio:.2f} of the estimate")
    assert 0.5 < ratio < 1.6 and peaks[4096] < 0.75 * peaks[None]


@needs_gpu
def test_the_default_budget_follows_free_memory_only_in_need(deep_model):
    policy = policy_on("cuda", deep_model, precision="bf16")
    budget, total = (
        TokenBudget(policy, ParallelLayout(), DeviceShare()),
        torch.cuda.mem_get_info()[1],
    )
    usual = budget.default(policy, 1000, backward=True)
    assert (
        TokenBudget(policy, ParallelLayout(), DeviceShare(0.05)).default(policy, 1000, True) < usual
    )
    taken = [torch.empty(total // 10, dtype=torch.uint8, device="cuda")]
    assert budget.default(policy, 1000, backward=True) == usual
    left = (
        torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    )
    taken.append(torch.empty(left - total // 16, dtype=torch.uint8, device="cuda"))
    assert 1000 <= budget.default(policy, 1000, backward=True) < usual
    assert "less free memory" in SLOWDOWNS.pop()
    taken.clear()
    torch.cuda.empty_cache()
