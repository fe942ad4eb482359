"""The CPUs and GPUs that a trial asks for, and the threads that it then uses."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import ray
import torch

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import ConfigError

Bundle = dict[str, float]


def bundles_for(config: Any) -> list[Bundle]:
    """In the order that RLlib places them: the main process, the runners, the learners.

    A runner that shares GPUs has one bundle with their learners, which keeps them on one node.
    """
    resolved: ResolvedConfig = config.resolved
    learner_gpus, num_runners = resolved.num_gpus_per_learner, resolved.num_env_runners
    runner = {"CPU": config.num_cpus_per_env_runner, "GPU": resolved.num_gpus_per_env_runner}
    learner_cpus = config.num_cpus_per_learner
    if learner_cpus == "auto":
        learner_cpus = 0 if learner_gpus else 1
    learner = {"CPU": learner_cpus, "GPU": learner_gpus}
    runner |= config.custom_resources_per_env_runner
    learner |= config.custom_resources_per_learner
    workers = [runner] * num_runners + [learner] * config.num_learners
    beside_main: Bundle = {}
    if resolved.shares_gpus:
        runner["GPU"] = 0
        together = _added(runner, *[learner] * resolved.tensor_parallel_size)
        workers, beside_main = (
            ([together] * num_runners, {}) if config.num_learners else ([], runner)
        )

    main_cpus = config.num_cpus_for_main_process
    if main_cpus == "auto":
        spare = max(_on_each_node("CPU")) - sum(bundle["CPU"] for bundle in workers)
        computes = not (config.num_learners and (num_runners or resolved.is_supervised))
        # Tune drops an empty bundle, which would shift the others, so it gets at least a sliver.
        main_cpus = max(spare, 0.01) if computes and not learner_gpus else min(max(spare, 0.01), 1)
    main = {"CPU": main_cpus, "GPU": 0 if config.num_learners else learner_gpus}
    return [_added(main | config.custom_resources_for_main_process, beside_main), *workers]


def check_cluster_has(bundles: list[Bundle]) -> None:
    """Ray would wait for ever instead."""
    available = ray.cluster_resources() if ray.is_initialized() else local_resources()
    for name, amount in _added(*bundles).items():
        if amount > available.get(name, 0):
            raise ConfigError(
                f"The run needs {amount:g} {name}, but the cluster has {available.get(name, 0):g}. "
                "Lower num_env_runners, num_learners or what each asks for (fractions work), "
                "or set wait_for_resources if the cluster will grow."
            )
    wide = [bundle["GPU"] for bundle in bundles if bundle["GPU"] > 1]
    if wide and len(wide) > (fitting := sum(gpus // wide[0] for gpus in _on_each_node("GPU"))):
        raise ConfigError(
            f"The run needs {len(wide)} sets of {wide[0]:g} GPUs, each set on one node, but the "
            f"nodes have room for {fitting:g}. Lower tensor_parallel_size."
        )


def notes_outside_tune(config: Any) -> Iterator[str]:
    """Only a trial's bundle tells Ray that the main process uses a GPU."""
    resolved: ResolvedConfig = config.resolved
    has_local_gpu = resolved.num_gpus_per_learner and not config.num_learners
    has_gpu_runners = resolved.num_env_runners and resolved.num_gpus_per_env_runner
    if has_local_gpu and has_gpu_runners and not (resolved.shares_gpus or config.local_gpu_idx):
        yield (
            "Outside Tune, Ray does not know that the learner in this process uses GPU 0, and may "
            "give that GPU to a runner too. Set num_learners: 1."
        )


def has_gpu() -> bool:
    if ray.is_initialized():
        return bool(ray.cluster_resources().get("GPU"))
    return torch.cuda.is_available()


def local_resources() -> dict[str, float]:
    return {"CPU": _usable_cores(), "GPU": torch.cuda.device_count()}


def use_assigned_cpus(in_bundle: float = 1) -> None:
    """In an actor: as many threads as it was given CPUs, but no more than there are cores.

    A colocated runner is given none, since its learners' bundle holds them.
    """
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        assigned = ray.get_runtime_context().get_assigned_resources().get("CPU", in_bundle)
        torch.set_num_threads(max(1, min(round(assigned), _usable_cores())))


def _added(*bundles: Bundle) -> Bundle:
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(bundle)
    return dict(total)


def _on_each_node(resource: str) -> list[float]:
    if not ray.is_initialized():
        return [local_resources()[resource]]
    return [node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]]


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
