"""bitsandbytes' CUDA kernels, under the checks that its CPU ones pass, and the step's peak."""

import pytest
import torch

from rllib_llm.engines.choice import torch_engine
from rllib_llm.training.adamw_8bit import moment_bytes
from rllib_llm.training.optimizer import Optimizer, StepSettings, default_adamw
from tests.engines.test_engines import generate, requests_for
from tests.gpu.helpers import gap_to_the_learner, needs_gpu, policy_on
from tests.modeling.test_nf4 import NF4, assert_equals_peft_on_rounded_weights
from tests.tiny import save_tiny_model
from tests.training.test_adamw_8bit import (
    SHAPES,
    assert_follows_adamw,
    assert_steps_without_a_gradient_stay_small,
)

pytestmark = needs_gpu


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.02)])
def test_nf4_in_the_learner_and_the_paged_engine(model, precision, tolerance, checkpointing):
    options = {"precision": precision, "activation_checkpointing": checkpointing}
    policy = policy_on("cuda", model, **NF4, **options)
    assert_equals_peft_on_rounded_weights(policy, model, tolerance)
    requests = generate(torch_engine(policy), requests_for(samples=4, max_tokens=20))
    assert gap_to_the_learner(policy, requests) < tolerance


@pytest.mark.parametrize("shape", SHAPES)
def test_adamw_8bit_follows_adamw(shape):
    assert_follows_adamw(shape, "cuda")


def test_steps_without_a_gradient_stay_small():
    assert_steps_without_a_gradient_stay_small("cuda")


@pytest.mark.parametrize("kind", ["adamw", "adamw_8bit"])
def test_offload_lowers_the_steps_peak(tmp_path, kind):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 8}
    policy, peaks = policy_on("cuda", save_tiny_model(tmp_path, **sizes)), []
    weights, settings = list(policy.trainable_weights().values()), StepSettings(1e-3)
    for offload in (True, False):
        optimizer = Optimizer(policy, offload, [default_adamw(policy, settings, weights, kind)])
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            optimizer.step(settings)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] - peaks[0] > 0.8 * sum(moment_bytes(w.shape, kind) for w in weights)
