"""Against torch's AdamW and the library's own 8-bit one, on given gradients."""

import pytest
import torch

from rllib_llm.modeling.low_bit import bitsandbytes
from rllib_llm.training import adamw_8bit
from rllib_llm.training.adamw_8bit import RowwiseAdamW8bit, moment_bytes

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-8, "weight_decay": 0.1}
SHAPES = [(32, 512), (20, 300), (3, 24, 64), (512, 8), (5000,)]


def change_after(kind, gradients):
    """Returns how far the steps move a weight, and its state."""
    start = torch.linspace(-1, 1, gradients[0].numel()).view_as(gradients[0]).to(gradients.device)
    weight = torch.nn.Parameter(start.clone())
    optimizer = kind([{"params": [weight], **SETTINGS}])
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach() - start, optimizer.state[weight]


def random_gradients(shape, steps=10):
    return torch.randn(steps, *shape, generator=torch.Generator().manual_seed(0))


def assert_follows_adamw(shape, device):
    gradients = random_gradients(shape).to(device)
    gradients[:, 0] *= 1e-4  # A block that ran on into the next row would lose this one.
    found, state = change_after(RowwiseAdamW8bit, gradients)
    expected = change_after(torch.optim.AdamW, gradients)[0]
    for part in (0, ...):
        assert (found - expected)[part].norm() < 0.03 * expected[part].norm()
    size = sum(value.nbytes for value in state.values() if torch.is_tensor(value))
    assert size == moment_bytes(shape, "adamw_8bit")
    assert (size < 0.27 * moment_bytes(shape, "adamw")) == (shape in SHAPES[:3])


def assert_steps_without_a_gradient_stay_small(device):
    gradients = random_gradients((32, 256), steps=3).to(device) * torch.logspace(-6, 0, 256).to(
        device
    )
    gradients[1:] = 0
    assert change_after(RowwiseAdamW8bit, gradients)[0].abs().max() < 3 * SETTINGS["lr"]


@pytest.mark.parametrize("shape", SHAPES)
def test_it_follows_adamw(monkeypatch, shape):
    monkeypatch.setattr(adamw_8bit, "CPU_PIECE", 2000)
    assert_follows_adamw(shape, "cpu")


def test_on_rows_of_whole_blocks_it_is_the_librarys_optimiser():
    gradients = random_gradients((32, 512))
    kinds = RowwiseAdamW8bit, bitsandbytes().optim.AdamW8bit
    assert torch.equal(*(change_after(kind, gradients)[0] for kind in kinds))


def test_steps_without_a_gradient_stay_small():
    assert_steps_without_a_gradient_stay_small("cpu")
