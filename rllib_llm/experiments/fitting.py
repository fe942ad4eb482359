"""What `check` says of a footprint: the figures, whether they fit, and what to change if not."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rllib_llm.algorithms.sizing import GIB, checkpointing_note, host_bytes, usable
from rllib_llm.config import remedies
from rllib_llm.experiments.finding import Finding
from rllib_llm.experiments.footprint import Footprint
from rllib_llm.experiments.spec import ExperimentSpec
from rllib_llm.storage import is_uri
from rllib_llm.training.memory import Uses

# A change is not worth naming if it saves less than this share of the peak.
LEAST_SAVING = 0.01


def as_it_would_run(footprint: Footprint) -> tuple[Footprint, str | None]:
    """With activation checkpointing, and its note, if the run would turn that on."""
    if footprint.fits_learner or not footprint.config.leaves_checkpointing_open:
        return footprint, None
    note = checkpointing_note(footprint.learner.peak, footprint.learner_room)
    return _with(footprint, {"activation_checkpointing": True}), note


def judge_footprint(
    footprint: Footprint, experiment: ExperimentSpec, output: str, runs_here: bool
) -> Iterator[Finding]:
    config, machine = footprint.config, footprint.machine
    if config.num_gpus_per_learner or (config.num_env_runners and config.num_gpus_per_env_runner):
        size, room = _gib(machine.gpu_bytes), _gib(usable(machine.gpu_bytes))
        text = f"{machine.gpu_name}, {machine.gpus_per_node} to a node: {size} GiB each"
        yield Finding("GPU", f"{text}, of which {room} are for tensors. --device names another.")
    footprint, note = as_it_would_run(footprint)
    if note:
        yield Finding("Note", note)
    yield from _learner(footprint)
    if not config.is_supervised:
        yield from _vllm(footprint) if config.engine == "vllm" else _torch_sampler(footprint)
    yield from _host(footprint, runs_here)
    yield from _disk(footprint, experiment, output, runs_here)
    if footprint.scratch_bytes > (free := _free_bytes(scratch := tempfile.gettempdir())):
        yield Finding(
            "warning",
            f"The export needs {_gib(footprint.scratch_bytes)} GiB in {scratch}, which has "
            f"{_gib(free)} free. Set TMPDIR to another folder.",
        )


def _learner(footprint: Footprint) -> Iterator[Finding]:
    learner, layout = footprint.learner, footprint.layout
    text = f"about {_gib(learner.peak)} GiB for each learner"
    text += f" of {layout.shard_size} that share the weights" * layout.is_sharded
    text += f", at {learner.tokens:,} tokens in a micro-batch"
    yield Finding("Memory", f"{text}\n{_parts(learner.uses)}")
    if not footprint.fits_learner:
        text = (
            f"A learner has room for {_gib(footprint.learner_room)} GiB. {_way_to_fit(footprint)}"
        )
        yield _too_large(footprint, text)


def _way_to_fit(footprint: Footprint) -> str:
    """Takes changes in their order until the learner fits, and then drops those that it can."""
    steps: list[remedies.Change] = []
    while not (current := _with(footprint, *steps)).fits_learner:
        if (step := _next_change(current)) is None:
            remedy = remedies.last_resort(footprint.config)
            return f"No setting of memory alone is enough. Try {remedy}."
        steps.append(step)
    for step in steps[-2::-1]:
        others = [each for each in steps if each is not step]
        steps = others if _with(footprint, *others).fits_learner else steps
    peak = _with(footprint, *steps).learner.peak
    return f"With {remedies.as_text(_merged(steps))} it needs about {_gib(peak)} GiB."


def _next_change(footprint: Footprint) -> remedies.Change | None:
    model, enough = footprint.task.source.config, (1 - LEAST_SAVING) * footprint.learner.peak
    changes = remedies.learner_remedies(footprint.config, model, footprint.lengths.sequence)
    return next((each for each in changes if _with(footprint, each).learner.peak < enough), None)


def _vllm(footprint: Footprint) -> Iterator[Finding]:
    if (vllm := footprint.vllm) is None:
        return
    uses = {"weights": vllm.weights, "a step": vllm.step, "cache": max(vllm.cache, 0)}
    when = " between updates" * footprint.config.shares_gpus
    yield Finding(
        "vLLM",
        f"about {_gib(sum(uses.values()))} GiB of each GPU{when}; the cache holds "
        f"{vllm.sequences:,} sequences of {footprint.lengths.sequence:,} tokens\n{_parts(uses)}",
    )
    if footprint.config.tensor_parallel_size > (gpus := footprint.machine.gpus_per_node):
        remedy = "Lower tensor_parallel_size, or give --gpus-per-node."
        yield Finding("warning", f"A vLLM must lie on one node, and that has {gpus} GPUs. {remedy}")
    if not vllm.can_start:
        yield Finding(
            "problem",
            f"vLLM would not start: the longest sequence allowed needs {vllm.per_request / GIB:.2f}"
            f" GiB of cache. Try {remedies.cache_remedy(footprint.config)}.",
        )


def _torch_sampler(footprint: Footprint) -> Iterator[Finding]:
    config, uses = footprint.config, footprint.torch_sampler
    is_apart = config.num_env_runners and not config.shares_gpus
    gpus = config.num_gpus_per_env_runner if is_apart else config.num_gpus_per_learner
    if not gpus:  # It counts towards the host.
        return
    needed, room = sum(uses.values()), usable(min(gpus, 1) * footprint.machine.gpu_bytes)
    yield Finding("Sampler", f"about {_gib(needed)} GiB of its GPU\n{_parts(uses)}")
    if needed > room:
        remedy = "a lower max_cached_tokens in engine_kwargs, lora_rank, or engine: vllm"
        yield _too_large(footprint, f"The sampler has room for {_gib(room)} GiB. Try {remedy}.")


def _host(footprint: Footprint, runs_here: bool) -> Iterator[Finding]:
    config, uses = footprint.config, footprint.host()
    needed, total = sum(uses.values()), footprint.machine.host_bytes or runs_here * host_bytes()
    yield Finding("Host", f"about {_gib(needed)} GiB on the fullest node\n{_parts(uses)}")
    # On a CPU, a learner that is too large has had its own finding.
    if total and needed > total and (footprint.gpu_bytes or footprint.fits_learner):
        is_loading = "loading" in uses
        text = (
            f"The host has {_gib(total)} GiB. Try {remedies.host_remedy(config, not is_loading)}."
        )
        is_certain = needed - uses.get("rollouts", 0) > total and bool(footprint.gpu_bytes)
        yield Finding("problem" if is_certain else "warning", text)


def _disk(
    footprint: Footprint, experiment: ExperimentSpec, output: str, runs_here: bool
) -> Iterator[Finding]:
    uses, each = footprint.disk(experiment), footprint.rollout_bytes
    models, rollouts = sum(uses.values()), each * (footprint.iterations or 1)
    lines = [
        f"about {_gib(models + rollouts)} GiB for each trial",
        _parts(uses | {"rollout files": rollouts}),
        f"An iteration's rollout files take up to {each / 2**20:,.1f} MiB"
        + " for each round of dynamic_sampling" * footprint.config.dynamic_sampling
        + ". The run has no known end, so one is counted" * (not footprint.iterations)
        + ".",
    ]
    yield Finding("Disk", "\n".join(lines[:2] if footprint.config.is_supervised else lines))
    folder = footprint.config.rollout_dir or output
    if models > (free := _free_bytes(output)):
        remedy = "Give another, or lower checkpoint.keep_best or keep_latest."
        topic = "problem" if runs_here else "warning"
        yield Finding(topic, f"{output} has {_gib(free)} GiB free. {remedy}")
    elif rollouts + models * (folder == output) > (free := _free_bytes(folder)):
        remedy = "Lower rollout_keep_ratio, or set rollout_dir."
        yield Finding(
            "warning", f"Long replies would fill the {_gib(free)} GiB of {folder}. {remedy}"
        )


def _too_large(footprint: Footprint, text: str) -> Finding:
    """Conversations without a limit of their own may stay far below the model's context."""
    if footprint.task.limits.max_turns > 1 and not footprint.config.max_episode_tokens:
        return Finding("warning", f"{text} If conversations are shorter, set max_episode_tokens.")
    return Finding("problem", text)


def _with(footprint: Footprint, *changes: remedies.Change) -> Footprint:
    return replace(footprint, config=footprint.config.changed(**_merged(changes)))


def _merged(changes: Iterable[remedies.Change]) -> remedies.Change:
    return {key: value for change in changes for key, value in change.items()}


def _free_bytes(location: str) -> float:
    if is_uri(location):
        return float("inf")
    folder = Path(location).expanduser().absolute()
    return shutil.disk_usage(next(p for p in [folder, *folder.parents] if p.exists())).free


def _parts(uses: Uses) -> str:
    return ", ".join(f"{name} {_gib(size)}" for name, size in uses.items() if size)


def _gib(size: float) -> str:
    return f"{size / GIB:,.1f}"
