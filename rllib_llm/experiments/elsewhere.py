"""Lets `check` judge an experiment that is meant for GPUs on a machine that has none."""

from dataclasses import replace

import torch

from rllib_llm.config.resolved import NARROWING_KEYS, has_vllm
from rllib_llm.config.settings import DEFAULTS
from rllib_llm.experiments.prepared import OURS, algorithm_named
from rllib_llm.experiments.spec import NamedExperiment
from rllib_llm.user_code import is_reference

_GPU_KEYS = ("num_gpus_per_learner", "num_gpus_per_env_runner")


def is_for_another_machine(experiment: NamedExperiment, wants_gpus: bool) -> bool:
    """Whether it needs GPUs or a vLLM that are not here."""
    if experiment.spec.run not in OURS and not is_reference(experiment.spec.run):
        return False
    config = DEFAULTS | experiment.spec.config
    uses_vllm = config["engine"] == "vllm"
    if torch.cuda.is_available():
        return uses_vllm and not has_vllm()
    has_cpu_vllm = has_vllm() and torch.version.cuda is None
    return (
        wants_gpus
        or any(config[key] not in ("auto", 0) for key in _GPU_KEYS)
        or config["tensor_parallel_size"] != 1
        or config["weight_transfer"] == "native"
        or (uses_vllm and not has_cpu_vllm)
    )


def as_on_gpus(experiment: NamedExperiment) -> NamedExperiment:
    """With each "auto" decided as on a machine that has GPUs and vLLM."""
    defaults = algorithm_named(experiment.spec.run, experiment.file.parent).get_default_config()
    config = DEFAULTS | vars(defaults) | experiment.spec.config
    needs_torch = any(config[key] != DEFAULTS[key] for key in (*NARROWING_KEYS, "quantization"))
    there = {
        "num_gpus_per_learner": 1,
        "num_gpus_per_env_runner": config["tensor_parallel_size"],
        "engine": "torch" if needs_torch or config["num_gpus_per_env_runner"] == 0 else "vllm",
    }
    decided = {key: value for key, value in there.items() if config[key] == "auto"}
    spec = replace(experiment.spec, config=experiment.spec.config | decided)
    return replace(experiment, spec=spec)
