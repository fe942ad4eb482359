"""Each family of models on a GPU, against the same model on a CPU."""

import numpy as np
import pytest
import torch

from rllib_llm.engines.choice import torch_engine
from rllib_llm.engines.paged_attention import _implementation, gathering_attention
from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.flex_attention import kernel_is_sound
from rllib_llm.modeling.source import inspect_model
from rllib_llm.rollout.chat import ChatFormat
from tests.engines.test_engines import assert_log_probs_are_the_models, generate, requests_for
from tests.families import FAMILIES, IMAGE, family_folder
from tests.gpu.helpers import gap_to_the_learner, needs_gpu, policy_on
from tests.modeling.test_images import PROMPTS, VISION_FAMILIES, request_for, sampled
from tests.plain import branching_sequences, gradients, plain_outputs, stock_model

pytestmark = needs_gpu
# The heads and the head size of the queries, the keys and the values.
REAL_HEADS = {
    "qwen2.5-7b": ((28, 128), (4, 128), (4, 128)),
    "smollm2-135m": ((9, 64), (3, 64), (3, 64)),
    "phi3-mini": ((32, 96), (32, 96), (32, 96)),
    "qwen3.5": ((16, 256), (4, 256), (4, 256)),
    "gemma4-global": ((8, 512), (2, 512), (2, 512)),
    "deepseek-v3": ((16, 192), (16, 192), (16, 128)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_in_fp32_samples_and_gradients_are_the_stock_models(name, tmp_path_factory):
    folder, sequences = family_folder(name, tmp_path_factory), branching_sequences()
    policy, stock = policy_on("cuda", folder), stock_model(folder)
    policy(policy.pack(sequences), 1.0).logprobs.mean().backward()
    plain_outputs(stock, sequences)[0].mean().backward()
    ours = gradients(policy.model)
    for weight, gradient in gradients(stock).items():
        torch.testing.assert_close(ours[weight].cpu(), gradient, atol=1e-3, rtol=1e-2)
    assert_log_probs_are_the_models(folder, generate(torch_engine(policy), text_requests()))


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_in_bf16_the_learner_agrees_and_has_a_gradient(name, lora_rank, tmp_path_factory):
    folder = family_folder(name, tmp_path_factory)
    policy = policy_on("cuda", folder, precision="bf16", lora_rank=lora_rank)
    assert gap_to_the_learner(policy, generate(torch_engine(policy), text_requests())) < 0.03
    policy(policy.pack(branching_sequences()), 1.0).logprobs.mean().backward()
    norm = torch.nn.utils.get_total_norm([w.grad for w in policy.trainable_weights().values()])
    assert 0 < norm < torch.inf


@torch.no_grad()
@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_pictures_give_what_they_give_on_a_cpu(name, tmp_path_factory):
    folder = family_folder(name, tmp_path_factory)
    chat, policy = ChatFormat(inspect_model(folder)), policy_on("cuda", folder, precision="bf16")
    sequences = sampled(torch_engine(policy), [request_for(chat, *prompt) for prompt in PROMPTS])
    on_cpu = policy_on("cpu", folder)
    expected = on_cpu(on_cpu.pack(sequences), 1.0).logprobs
    sampler = torch.tensor(np.concatenate([sequence.logprobs for sequence in sequences]))
    for found in (sampler, policy(policy.pack(sequences), 1.0).logprobs.cpu()):
        assert (found - expected).abs().mean() < 0.03


@pytest.mark.parametrize("name", REAL_HEADS)
def test_the_attention_kernels_take_the_heads_of_real_models(name):
    options = AttentionOptions(scale=0.1, window=None, softcap=None)
    arguments = torch.device("cuda"), torch.bfloat16, REAL_HEADS[name], options
    assert kernel_is_sound(*arguments)
    assert _implementation(*arguments) is not gathering_attention


def text_requests():
    """They end before the stock model would take a sampled token for a picture."""
    requests = requests_for()
    for request in requests:
        request.ends_turn = lambda ids: ids[-1] >= IMAGE
    return requests
