"""Whole runs on a GPU, through the public API and with the defaults that a GPU brings."""

import pytest
import torch

from tests.gpu.helpers import needs_gpu

ray = pytest.importorskip("ray")

from rllib_llm import DAPOConfig, GRPOConfig, TextPPOConfig  # noqa: E402
from tests.algorithms.helpers import ROWS, has_learned, running, tensors_of, train  # noqa: E402
from tests.plain import stock_model  # noqa: E402

pytestmark = needs_gpu
ACTORS = {"num_env_runners": 1, "num_learners": 1}
ACTORS |= {"num_gpus_per_env_runner": 0.5, "num_gpus_per_learner": 0.5}
RUNS = {
    "grpo": (GRPOConfig, {"kl_coeff": 0.01}),
    "dapo": (DAPOConfig, {}),
    "ppo": (TextPPOConfig, {}),
    "lora": (GRPOConfig, {"lora_rank": 8, "kl_coeff": 0.01, "lr": 2e-2}),
    "offload": (GRPOConfig, {"offload": True, "kl_coeff": 0.01}),
    "actors": (GRPOConfig, ACTORS),
}


@pytest.fixture(scope="module", autouse=True)
def cluster_with_the_gpu():
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=2**28)
    yield
    ray.shutdown()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_learns_resumes_and_exports(name, tiny_model, tmp_path):
    kind, settings = RUNS[name]
    with running(tiny_model, kind, engine="torch", eval_dataset=ROWS, **settings) as algorithm:
        results = train(algorithm, 2)
        algorithm.save_to_path(tmp_path / "checkpoint")
        results += train(algorithm, 1)
        third = tensors_of(algorithm)
        results += train(algorithm, 17)
        stock_model(algorithm.export_pretrained(tmp_path / "model"))
        algorithm.restore_from_path(tmp_path / "checkpoint")
        algorithm.train()
        torch.testing.assert_close(tensors_of(algorithm), third, atol=1e-4, rtol=0)
    assert "cuda, bf16" in results[0]["setup"] and results[0]["perf/max_memory_allocated_gb"] > 0
    assert all(result["rollout/logprob_gap"] < 0.03 for result in results)
    assert has_learned(results)


def test_streaming_learns(tiny_model):
    settings = ACTORS | {"streaming": True, "max_staleness": 2, "importance_mask": [0.5, 5]}
    with running(tiny_model, engine="torch", **settings) as algorithm:
        assert has_learned(train(algorithm, 25))
