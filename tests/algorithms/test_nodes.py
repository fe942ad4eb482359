"""A second Ray node, on loopback."""

import contextlib
import itertools
import os
import shutil

import pytest
import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rllib_llm import GRPO
from rllib_llm.algorithms import ray_private
from rllib_llm.algorithms.colocation import Site, own_site, own_vllm_share, runner_options
from rllib_llm.algorithms.ray_private import restart_runner
from rllib_llm.errors import ConfigError
from tests.algorithms.helpers import learners_on_cpus, running, tiny_config, train
from tests.experiments.helpers import wait_for


@contextlib.contextmanager
def second_node(cluster, **resources):
    before = ray.cluster_resources()["CPU"]
    node = cluster.add_node(num_cpus=4, **resources)
    try:
        yield node.node_id
    finally:
        cluster.remove_node(node)
        wait_for(lambda: ray.cluster_resources()["CPU"] == before)


def test_a_run_spans_two_nodes_and_carries_the_users_code(ray_cluster, tiny_model, tmp_path):
    (tmp_path / "task.py").write_text(
        "from beside_it import SCALE\n"
        "def score(completion_ids, **_): return [SCALE + sum(ids) for ids in completion_ids]"
    )
    (tmp_path / "beside_it.py").write_text("SCALE = 1000")
    far = {"custom_resources_per_env_runner": {"far": 1}, "num_env_runners": 1}
    values = tiny_config(tiny_model, reward=f"{tmp_path}/task.py:score", **far).to_dict()
    shutil.rmtree(tmp_path)  # as on a machine that never had the files
    with second_node(ray_cluster, resources={"far": 1}) as other:
        algorithm = GRPO(config=values)
        try:
            here, there = algorithm.env_runner_group.foreach_env_runner(
                lambda _: ray.get_runtime_context().get_node_id()
            )
            results = train(algorithm, 3)
        finally:
            algorithm.stop()
    assert here != there == other
    assert all(r["critic/score/min"] > 1000 and r["rollout/logprob_gap"] < 1e-4 for r in results)


@pytest.fixture
def on_logical_gpus(monkeypatch):
    """Ray only counts GPUs, so its placement can be checked without any, and without vLLM."""
    monkeypatch.setattr("rllib_llm.config.combinations.has_vllm", lambda: True)
    return {"engine": "vllm", "colocate": True}


@pytest.mark.slow
@pytest.mark.thorough
def test_16_colocated_learners_are_placed_on_two_nodes_of_8_gpus(ray_cluster, on_logical_gpus):
    """With bare actors in the learners' place, as 16 real ones would import torch 16 times."""

    @ray.remote(num_cpus=0, num_gpus=1)
    class Tenant:
        def site(self):
            return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

    def placed(wanted):
        group = ray.util.placement_group(wanted.bundles, wanted.strategy)
        assert group.wait(60)
        return group

    def request(**settings):
        settings = on_logical_gpus | {"num_learners": 16, "num_cpus_per_env_runner": 0.5} | settings
        return GRPO.default_resource_request(tiny_config("model", **settings))

    with second_node(ray_cluster, num_gpus=8) as one, second_node(ray_cluster, num_gpus=8) as two:
        with pytest.raises(ConfigError, match=r"5 sets of 3 GPUs.* room for 4"):
            request(num_learners=15, tensor_parallel_size=3)
        wide = placed(request(tensor_parallel_size=4))
        nodes = ray.util.placement_group_table(wide)["bundles_to_node_id"]
        assert sorted(nodes[index] for index in range(1, 5)) == sorted([one, two] * 2)
        ray.util.remove_placement_group(wide)

        group = placed(request())
        anywhere = PlacementGroupSchedulingStrategy(group)  # RLlib places learners like this.
        tenants = [Tenant.options(scheduling_strategy=anywhere).remote() for _ in range(16)]
        sites = ray.get([tenant.site.remote() for tenant in tenants], timeout=120)
        ray.util.remove_placement_group(group)
    every_gpu = sorted(itertools.product((one, two), "01234567"))
    assert sorted(sites) == every_gpu
    for size in (1, 4):
        runners = [
            (each["scheduling_strategy"].node_id, each["runtime_env"]["env_vars"])
            for each in runner_options([Site(*site, 0.5) for site in sites], size)
        ]
        used = [(n, gpu) for n, v in runners for gpu in v["CUDA_VISIBLE_DEVICES"].split(",")]
        assert len(runners) == 16 // size and sorted(used) == every_gpu


@pytest.mark.slow
@pytest.mark.thorough
def test_a_colocated_runner_starts_and_restarts_on_its_learners_gpus(
    ray_cluster, tiny_model, on_logical_gpus, monkeypatch
):
    def place(actor):
        return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

    settings = on_logical_gpus | learners_on_cpus(monkeypatch) | {"tensor_parallel_size": 2}
    with second_node(ray_cluster, num_gpus=2) as node:
        with running(
            tiny_model, **settings, num_learners=2, num_cpus_per_env_runner=2
        ) as algorithm:
            assert sorted(algorithm.learners.each(place)) == [(node, "0"), (node, "1")]
            group = algorithm.env_runner_group
            assert group.foreach_env_runner(place, local_env_runner=False) == [(node, "0,1")]
            assert group.foreach_env_runner(lambda _: torch.get_num_threads())[-1] == 2
            restart_runner(group, 1)
            wait_for(group.probe_unhealthy_env_runners)
            assert group.foreach_env_runner(place, local_env_runner=False) == [(node, "0,1")]
        wait_for(lambda: ray.available_resources().get("GPU") == 2)


@pytest.mark.slow
def test_outside_tune_a_runner_that_may_take_the_learners_gpu_gets_a_note(
    ray_cluster, tiny_model, on_logical_gpus, monkeypatch
):
    monkeypatch.setattr(ray_private, "get_device", ray_private.get_device)  # It is replaced below.
    settings = on_logical_gpus | learners_on_cpus(monkeypatch) | {"colocate": False}
    with (
        second_node(ray_cluster, num_gpus=2),
        running(tiny_model, **settings, num_env_runners=1) as algorithm,
    ):
        assert "Set num_learners: 1" in algorithm.run_log.take_notes()


def test_vllm_gets_what_the_learner_will_leave_of_the_gpu(ray_cluster, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (70, 80))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    sites = [own_site(torch.device("cuda", index), moments) for index, moments in ((1, 22), (0, 6))]
    assert [site.vllm_share for site in sites] == pytest.approx([0.5, 0.7])
    [options] = runner_options(sites, 2)
    for name, value in options["runtime_env"]["env_vars"].items():
        monkeypatch.setenv(name, value)
    assert (os.environ["CUDA_VISIBLE_DEVICES"], own_vllm_share()) == ("4,6", pytest.approx(0.5))
