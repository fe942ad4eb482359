import copy

import pytest
import torch

from rllib_llm.modeling.cpu_linear import use_onednn


@pytest.mark.parametrize("rows", [0, 1, 15, 16, 128, 129])
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_outputs_and_gradients_equal_those_of_torchs_layer(rows, frozen, wide, monkeypatch):
    monkeypatch.setattr("rllib_llm.modeling.cpu_linear.HAS_AVX512", wide)
    torch.manual_seed(0)
    plain = torch.nn.Linear(200, 400).requires_grad_(not frozen)
    fast = copy.deepcopy(plain)
    use_onednn(fast)
    if type(fast) is torch.nn.Linear:
        pytest.skip("this processor has no oneDNN")
    inputs, found = torch.randn(200, rows).T[None].requires_grad_(), []
    for layer in (plain, fast):
        output = layer(inputs)
        sources = [inputs] if frozen else [inputs, layer.weight, layer.bias]
        found.append([output, *torch.autograd.grad(output.sin().sum(), sources)])
    torch.testing.assert_close(found[1], found[0], atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(fast(inputs), found[0][0], atol=1e-5, rtol=1e-5)
