"""The comparison with torch that the kernels must pass before they are used."""

import pytest
import torch

from rllib_llm.cpu_kernels import self_check


def test_sound_kernels_pass_with_room_to_spare_in_any_mode(each_vector_width, monkeypatch):
    monkeypatch.setattr(self_check, "RELATIVE_TOLERANCE", self_check.RELATIVE_TOLERANCE / 10)
    state = torch.get_rng_state()
    for mode in (torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert self_check.wrong_kernel(each_vector_width) is None
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("error", [1.0, torch.nan])
@pytest.mark.parametrize(
    ("function", "outputs", "name"),
    [
        ("multiply", [2], "products"),
        ("add_gradient", [2], "products"),
        ("attend_tree", [3, 4], "tree attention"),
        ("tree_gradients", [6, 7, 8], "tree attention"),
        ("decode", [3], "decoding"),
        ("before_attention", [7], "decoder layers"),
        ("after_attention", [4], "decoder layers"),
        ("project", [2], "products"),
        ("normalise", [2], "row operations"),
        ("normalise_gradients", [3, 4], "row operations"),
        ("rotate", [3], "row operations"),
        ("gate", [2], "row operations"),
        ("gate_gradients", [3, 4], "row operations"),
        ("summarise_logits", [1], "softmax"),
        ("logit_gradients", [0], "softmax"),
    ],
)
def test_one_wrong_number_in_any_output_is_noticed(
    function, outputs, name, error, each_vector_width, monkeypatch
):
    run = each_vector_width.run
    for output in outputs:

        def faulty(called, *arguments, output=output):
            run(called, *arguments)
            if called == function:
                arguments[output].view(-1)[-1] += error

        monkeypatch.setattr(each_vector_width, "run", faulty)
        assert self_check.wrong_kernel(each_vector_width) == name
