"""Activation checkpointing for a run that would not fit, and the errors of one that does not."""

import json

import pytest
import ray
import torch

from rllib_llm import GRPO
from rllib_llm.algorithms import sizing
from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.algorithms.learner import TextLearner
from rllib_llm.algorithms.runner_stream import result_or_error
from rllib_llm.errors import ConfigError, OutOfMemoryError, RewardError
from tests.algorithms.helpers import reset, running, tiny_config

# The tiny model fits in this with replies of 4 tokens, and not with replies of 400.
SMALL_HOST, LONG = 2_000_000, {"max_response_tokens": 400, "generations_per_prompt": 2}
FROM_CUDA = "CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(sizing, "host_bytes", lambda: SMALL_HOST)


def recomputes(algorithm):
    """Whether an update runs a layer twice, with the iteration's result."""
    calls, layer = [], algorithm.learners.local.policy.model.model.layers[0].input_layernorm
    in_backward = lambda: torch._C._current_graph_task_id() >= 0  # noqa: E731
    with layer.register_forward_pre_hook(lambda *_: calls.append(in_backward())):
        result = algorithm.train()
    return any(calls), result


def test_a_run_that_would_not_fit_recomputes_unless_told_not_to(tiny_model, small_host):
    settings = {**LONG, "cpu_kernels": False, "stop_strings": list("abcdefgh")}
    settings["reward"] = lambda completions, **_: [float(len(text)) for text in completions]
    with running(tiny_model, **settings) as algorithm:
        is_on, result = recomputes(algorithm)
        assert is_on and "activation_checkpointing is turned on" in result["notes"]
        reset(algorithm, tiny_model, **settings, activation_checkpointing=False)
        is_on, plain = recomputes(algorithm)
        assert not is_on and "activation_checkpointing" not in plain["notes"]
        assert plain["actor/grad_norm"] == pytest.approx(result["actor/grad_norm"], rel=1e-5)
        assert plain["actor/grad_norm"] > 0
        settings |= {"max_response_tokens": 8, "max_tokens_per_micro_batch": 20}
        reset(algorithm, tiny_model, **settings)
        is_on, result = recomputes(algorithm)
        assert not is_on and result["actor/grad_norm"] > 0


@pytest.mark.parametrize("given", [{}, {"activation_checkpointing": False}])
def test_a_resumed_run_decides_the_same(tiny_model, small_host, tmp_path, given):
    with running(tiny_model, **LONG, **given) as algorithm:
        algorithm.save_to_path(tmp_path)
    resumed = GRPO.from_checkpoint(str(tmp_path))
    assert resumed.learners.local.policy.spec.activation_checkpointing == (not given)
    resumed.stop()
    key = "activation_checkpointing"
    saved = json.loads((tmp_path / "checkpoint.json").read_text())["config"][key]
    assert tiny_config(tiny_model, **{key: saved}).resolved.leaves_checkpointing_open == (not given)


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def allocate_too_much(*args, **kwargs):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "method", "failure", "settings", "words"),
    [
        (TextLearner, "build", allocate_too_much, {}, "host .* while loading .* lora_rank: 16"),
        (
            TextLearner,
            "update",
            allocate_too_much,
            {},
            "update. Try activation_checkpointing: true",
        ),
        (
            TextLearner,
            "update",
            raising(torch.OutOfMemoryError(FROM_CUDA)),
            {"max_tokens_per_micro_batch": 4000},
            "GPU .* update. Try max_tokens_per_micro_batch: 2000.* allocate 2.00 GiB",
        ),
        (
            TextLearner,
            "update",
            raising(ray.exceptions.OutOfMemoryError("Ray has killed it.")),
            {"activation_checkpointing": True, "max_tokens_per_micro_batch": 1},
            "host .* update. Try optimizer: adamw_8bit",
        ),
        (
            TextLearner,
            "annotate",
            raising(MemoryError()),
            {"kl_coeff": 0.1},
            "while scoring .* Try max_tokens_per_micro_batch: 19",
        ),
        (
            TextEnvRunner,
            "sample",
            # An actor's error arrives in this form.
            raising(result_or_error(raising(torch.OutOfMemoryError("No room.")))),
            {"engine_kwargs": {"max_sequences": 8}},
            "GPU .* while sampling.*max_sequences: 4",
        ),
        (TextEnvRunner, "sample", allocate_too_much, {}, "while sampling.*max_sequences: 128"),
        (
            TextEnvRunner,
            "sample",
            raising(ConfigError("vLLM cannot start:\nNo available memory for the cache blocks.")),
            {},
            "vLLM ran out of memory while sampling. Try tensor_parallel_size: 2",
        ),
    ],
)
def test_the_error_names_the_phase_and_the_next_setting(
    tiny_model, monkeypatch, owner, method, failure, settings, words
):
    monkeypatch.setattr(owner, method, failure)
    with pytest.raises(OutOfMemoryError, match=words), running(tiny_model, **settings) as algorithm:
        algorithm.train()


@pytest.mark.parametrize("error", [RewardError(FROM_CUDA), RuntimeError("Something else.")])
def test_other_errors_stay_as_they_are(tiny_model, monkeypatch, error):
    monkeypatch.setattr(TextEnvRunner, "sample", raising(error))
    with pytest.raises(type(error)) as caught, running(tiny_model) as algorithm:
        algorithm.train()
    assert (caught.type, str(caught.value)) == (type(error), str(error))


def test_a_program_that_catches_torchs_error_still_does(tiny_model):
    class Failing(TextLearner):
        def before_gradient_based_update(self, *, timesteps):
            raise torch.OutOfMemoryError(FROM_CUDA)

    with (
        running(tiny_model, learner_class=Failing) as algorithm,
        pytest.raises(torch.OutOfMemoryError, match="during the update"),
    ):
        algorithm.train()
