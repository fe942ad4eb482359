"""A second Ray node, on loopback."""

import contextlib
import shutil

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rllib_llm import GRPO
from tests.algorithms.helpers import tiny_config, train
from tests.experiments.helpers import wait_for


@contextlib.contextmanager
def second_node(cluster, **resources):
    node = cluster.add_node(num_cpus=4, **resources)
    try:
        yield node.node_id
    finally:
        cluster.remove_node(node)
        wait_for(lambda: ray.cluster_resources()["CPU"] == 8)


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


def test_colocate_gives_each_gpu_one_runner_and_one_learner(ray_cluster):
    """Ray only counts GPUs, so its placement can be checked without any."""

    @ray.remote(num_cpus=0)
    class Tenant:
        def gpu(self):
            return int(ray.get_gpu_ids()[0])

    with second_node(ray_cluster, num_gpus=2):
        request = GRPO.default_resource_request(tiny_config("model", colocate=True, num_learners=2))
        group = ray.util.placement_group(request.bundles, request.strategy)
        tenants = [
            Tenant.options(
                num_gpus=bundle["GPU"],
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            ).remote()
            for index, bundle in list(enumerate(request.bundles))[1:]
        ]
        gpus = ray.get([tenant.gpu.remote() for tenant in tenants], timeout=60)
        ray.util.remove_placement_group(group)
    assert sorted(gpus[:2]) == sorted(gpus[2:]) == [0, 1]
