import pytest
import torch

from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec
from tests.plain import sequence_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def policy_on(device, folder, **options):
    return load_policy(ModelSpec(folder, **options), bound_for=device).to(device)


def gap_to_the_learner(policy, requests):
    learner = policy(policy.pack([sequence_of(r.context, r.token_ids) for r in requests]), 1.0)
    sampler = torch.tensor([value for request in requests for value in request.logprobs])
    return (learner.logprobs.cpu() - sampler).abs().mean()
