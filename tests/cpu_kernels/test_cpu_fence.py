"""When the CPU kernels are used, and what a user sees when they cannot be."""

import functools
import json
import os
import shutil

import pytest
import torch

from rllib_llm import GRPOConfig
from rllib_llm.cpu_kernels import allocator, checked, kernels
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec
from tests.algorithms.scores import varied_scores
from tests.cpu_kernels.process import current_allocator
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.usefixtures("build_kernels")
GCC = shutil.which("gcc")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It is just large enough for every kernel."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "num_hidden_layers": 1}
    return save_tiny_model(tmp_path_factory.mktemp("model"), **sizes)


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Returns a function that makes the process forget its libraries and use another cache."""

    def forget(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        for module, name in ((checked, "_kernels_or_obstacle"), (allocator, "_built")):
            monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
        return tmp_path / cache / "rllib_llm"

    return forget


@pytest.fixture
def compilers(tmp_path, monkeypatch, new_process):
    """Returns a function that puts a shell script in the place of gcc, and a failure in g++'s."""

    def install(script):
        new_process("cache")
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        for name, body in (("gcc", script), ("g++", "exit 1")):
            (tmp_path / name).write_text(f"#!/bin/sh\ntouch '{tmp_path}/called'\n{body}\n")
            (tmp_path / name).chmod(0o755)

    return install


@pytest.fixture
def calls(monkeypatch):
    """The names of the C functions that have run."""
    names, run = set(), kernels.Kernels.run
    monkeypatch.setattr(
        kernels.Kernels, "run", lambda self, name, *rest: names.add(name) or run(self, name, *rest)
    )
    return names


def build(model, **settings):
    defaults = {
        "model_id": model,
        "dataset": [{"prompt": f"task {number}"} for number in range(4)],
        "reward": varied_scores,
        "max_response_tokens": 6,
        "num_unique_prompts_per_iter": 2,
    }
    return GRPOConfig().update_from_dict(defaults | settings).build_algo()


def notes_on_kernels(model, **settings):
    algorithm = build(model, **settings)
    results = [algorithm.train() for _ in range(2)]
    algorithm.stop()
    assert results[0]["actor/grad_norm"] > 0
    return [note for result in results for note in json.loads(result["notes"]) if "kernels" in note]


def is_stock(policy):
    modules = list(policy.model.modules())
    are_ours = any(type(module).__module__.startswith("rllib_llm") for module in modules)
    return not are_ours and not any("forward" in vars(module) for module in modules)


@pytest.mark.parametrize(
    ("script", "cause", "remedy"),
    [
        ("exit 3", "its exit status was 3", "Repair gcc"),
        ("exit 0", "gcc cannot build them", "Repair gcc"),
        (f'exec {GCC} "$@" -nostdinc', "math.h", "Repair gcc"),
        (f'exec {GCC} "$@" -O0 -fvisibility=hidden', "undefined symbol", "Repair gcc"),
        (f'exec {GCC} "$@" -O0 -Dlogf=log2f', "tree attention disagrees", "another gcc"),
    ],
    ids=["fails", "writes nothing", "has no headers", "exports nothing", "miscompiles"],
)
def test_a_broken_gcc_gets_one_note(model, compilers, script, cause, remedy):
    compilers(script)
    (note,) = notes_on_kernels(model)
    assert cause in note and remedy in note


def test_no_gcc_gets_one_note(model, new_process, tmp_path, monkeypatch):
    new_process("cache")
    monkeypatch.setenv("PATH", str(tmp_path))
    (note,) = notes_on_kernels(model)
    assert "gcc is not on the PATH. Install it" in note


def test_an_unsupported_processor_gets_one_note(model, compilers, monkeypatch):
    compilers("exit 1")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    (note,) = notes_on_kernels(model)
    assert "AVX2" in note


def test_a_truncated_library_is_built_again(model, compilers, new_process, tmp_path, calls):
    compilers(f'exec {GCC} "$@" -O0')
    load_policy(ModelSpec(model))
    (intact,) = (tmp_path / "cache/rllib_llm").iterdir()
    (cached := new_process("damaged") / intact.name).parent.mkdir(parents=True)
    cached.write_bytes(intact.read_bytes()[:5000])
    calls.clear()
    assert notes_on_kernels(model) == []
    assert "tree_gradients" in calls and cached.stat().st_size == intact.stat().st_size


@pytest.mark.parametrize(
    "settings", [{"cpu_kernels": False}, {"precision": "bf16"}], ids=["off", "bf16"]
)
def test_a_run_without_the_kernels_builds_nothing(model, compilers, tmp_path, settings):
    compilers("exit 1")
    teacher = save_tiny_model(tmp_path / "teacher")
    frozen_models = {"kl_coeff": 0.1, "advantage": "distillation", "teacher_model_id": teacher}
    assert notes_on_kernels(model, **settings, **frozen_models) == []
    assert not (tmp_path / "called").exists()


def test_a_model_bound_for_a_gpu_never_meets_the_kernels(model, compilers, tmp_path):
    compilers("exit 1")
    policy = load_policy(ModelSpec(model), bound_for="cuda")
    assert policy.uses_tree and is_stock(policy) and not (tmp_path / "called").exists()
    assert not is_stock(load_policy(ModelSpec(model))) and (tmp_path / "called").exists()


def test_the_switch_does_not_leak_between_two_algorithms(model, calls):
    standard, seen = current_allocator(), {}
    algorithms = {on: build(model, cpu_kernels=on) for on in (True, False)}
    for on, algorithm in algorithms.items():
        policy, allocators = algorithm.env_runner.module.policy, set()
        norm = policy.model.model.norm
        norm.register_forward_hook(lambda *_, found=allocators: found.add(current_allocator()))
        calls.clear()
        seen[on] = algorithm.train()
        assert is_stock(policy) != on
        assert (allocators != {standard}) == on
        if on:
            assert calls > {
                "gate_gradients",
                "attend_tree",
                "tree_gradients",
                "decode",
                "after_attention",
            }
        else:
            assert not calls
    for algorithm in algorithms.values():
        algorithm.stop()
    for name in ("actor/grad_norm", "actor/entropy"):
        assert seen[False][name] == pytest.approx(seen[True][name], rel=1e-4)
