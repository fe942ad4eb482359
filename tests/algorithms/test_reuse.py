"""`reset_config`, which Tune calls between the trials of one process."""

import shutil
import weakref

import pytest
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback

from rllib_llm import GRPOConfig, TextPPOConfig
from rllib_llm.modeling import loading
from tests.algorithms.helpers import ROWS, models_of, reset, running, tensors_of, train
from tests.algorithms.scores import varied_scores

pytestmark = pytest.mark.usefixtures("ray_cluster")
NEXT = {"lr": 3e-3, "temperature": 0.8, "reward": varied_scores, "generations_per_prompt": 4}


def outcome_of(algorithm):
    results = train(algorithm, 2)
    keys = ("training_iteration", "critic/score/mean", "actor/grad_norm", "evaluation/score/mean")
    numbers = [result[key] for result in results for key in keys]
    return numbers, tensors_of(algorithm), tensors_of(algorithm, "optimizer")


REMOTE = {"num_env_runners": 1, "num_learners": 2, "sharding": "fsdp", "max_staleness": 1}


@pytest.mark.parametrize(
    ("kind", "both", "changed"),
    [
        (GRPOConfig, {"kl_coeff": 0.1}, {"seed": 3, "kl_coeff": 0.2}),
        (GRPOConfig, {"lora_rank": 2, "kl_coeff": 0.1}, {}),
        (TextPPOConfig, {}, {}),
        pytest.param(GRPOConfig, REMOTE, {}, marks=pytest.mark.slow),
    ],
)
def test_the_next_trial_keeps_the_models_and_runs_as_a_fresh_one(tiny_model, kind, both, changed):
    both = both | {"eval_dataset": ROWS[:2], "evaluation_interval": 2}
    with running(tiny_model, kind, **both) as algorithm:
        train(algorithm, 3)
        before = models_of(algorithm)
        reset(algorithm, tiny_model, kind, **both | NEXT | changed)
        assert models_of(algorithm) == before
        found = outcome_of(algorithm)
    with running(tiny_model, kind, **both | NEXT | changed) as fresh:
        torch.testing.assert_close(found, outcome_of(fresh), atol=0, rtol=0)


def test_the_base_of_an_adapter_is_not_read_again(tiny_model, tmp_path):
    model = str(shutil.copytree(tiny_model, tmp_path / "model"))
    with running(model, lora_rank=2) as algorithm:
        algorithm.train()
        (tmp_path / "model" / "model.safetensors").unlink()
        reset(algorithm, model, lora_rank=2, **NEXT)
        assert algorithm.train()["actor/grad_norm"] > 0


@pytest.mark.parametrize(
    "changed",
    [{"lora_rank": 4}, {"seed": 1}, {"kl_coeff": 0.1}, {"engine_kwargs": {"max_sequences": 4}}],
)
def test_a_model_that_does_not_fit_is_freed_before_the_next_loads(tiny_model, changed, monkeypatch):
    with running(tiny_model, lora_rank=2) as algorithm:
        algorithm.train()
        old, load = weakref.ref(algorithm.env_runner.module.policy), loading.load_model
        alive = []
        monkeypatch.setattr(loading, "load_model", lambda name: alive.append(old()) or load(name))
        reset(algorithm, tiny_model, **{"lora_rank": 2} | changed)
    assert alive == [None]


def test_callbacks_start_afresh(tiny_model):
    class Recorder(RLlibCallback):
        def on_algorithm_init(self, **_):
            self.seen = []

        def on_train_result(self, result, **_):
            self.seen.append(result["training_iteration"])

    with running(tiny_model, callbacks_class=Recorder) as algorithm:
        train(algorithm, 2)
        [first], before = algorithm.callbacks, models_of(algorithm)
        reset(algorithm, tiny_model, callbacks_class=Recorder)
        algorithm.train()
        assert models_of(algorithm) == before
        assert (first.seen, algorithm.callbacks[0].seen) == ([1, 2], [1])
