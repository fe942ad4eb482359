"""The experiment files, release tests and examples that come with the package."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from rllib_llm.experiments import tuning
from rllib_llm.experiments.criteria import criteria_of
from rllib_llm.experiments.files import load_experiments
from rllib_llm.experiments.prepared import prepare
from rllib_llm.task.choice import task_of
from tests.algorithms.helpers import train
from tests.families import family_folder
from tests.rewards.helpers import need_sandbox

ROOT = Path(__file__).parents[2]
FILES = sorted([*ROOT.glob("tune_configs/*.yaml"), *ROOT.glob("release_tests/*/*.yaml")])


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_file_is_valid(file, tiny_model, tmp_path_factory):
    for experiment in load_experiments(str(file)):
        check_experiment(experiment, tiny_model, tmp_path_factory)


def check_experiment(experiment, tiny_model, tmp_path_factory):
    prepared = prepare(experiment)
    assert experiment.spec.stop
    assert bool(tuning.make_scheduler(prepared)) == bool(experiment.spec.scheduler)
    if "release_tests" in experiment.file.parts:
        assert criteria_of(experiment)
    if prepared.is_ours:  # what would be downloaded is replaced, and the rest is opened
        config = prepared.variants[0].copy(copy_frozen=False).policy(tiny_model)
        if config.image_processor_kwargs:
            config.policy(family_folder("smolvlm", tmp_path_factory))
        if config.teacher_model_id:
            config.task(teacher_model_id=tiny_model)
        if ".py:" not in config.dataset:
            rows = [{"question": "1 + 1?", "answer": "#### 2"}]
            config.task(dataset=rows, eval_dataset=rows)
        assert task_of(config.resolved).training_row(0)


def test_a_scaled_down_copy_of_the_dapo_recipe_trains(ray_cluster, tiny_model):
    [full] = load_experiments("dapo_math")
    published = {
        "num_unique_prompts_per_iter": 512,
        "generations_per_prompt": 16,
        "num_batches_per_update": 16,
        "max_prompt_tokens": 2048,
        "max_response_tokens": 20480,
        "overlong_buffer_tokens": 4096,
    }
    assert published.items() <= full.spec.config.items()
    rows = "[{prompt: one, answer: '1'}, {prompt: two, answer: '2'}]"
    smaller = (
        f"model_id={tiny_model};dataset={rows};eval_dataset={rows};max_prompt_tokens=32;"
        "max_response_tokens=5;overlong_buffer_tokens=2;num_unique_prompts_per_iter=4;engine=torch;"
        "num_env_runners=0;num_learners=0;tensor_parallel_size=1;sharding=ddp"
    )
    [small] = load_experiments("dapo_math", smaller.split(";"))
    config = prepare(small).variants[0]
    assert (config.clip_low, config.clip_high, config.clip_dual) == (0.2, 0.28, 10)
    assert (config.loss_aggregation, config.kl_coeff) == ("token_mean", 0)
    algorithm = config.build_algo()
    first, second = train(algorithm, 2)
    algorithm.stop()
    assert first["actor/optimizer_steps"] == 16 and first["rollout/dropped_groups"] > 0
    assert first["actor/lr"] == pytest.approx(1e-6 * (5 + 6) / 16)  # ten steps of warm-up
    assert second["actor/lr"] == pytest.approx(1e-6)
    assert first["critic/score/min"] == -2 and first["critic/score/max"] >= 0
    assert first["rollout/unfiltered_score/mean"] < first["critic/score/mean"]


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.stem)
def test_an_example_trains(file, ray_cluster, tiny_model):
    if "unit_tests" in file.read_text():
        need_sandbox()
    algorithm = runpy.run_path(str(file))["config"].policy(tiny_model).build_algo()
    result = algorithm.train()
    algorithm.stop()
    assert result["num_episodes_lifetime"] == 32 and result["rollout/logprob_gap"] < 1e-4
    assert result["rollout/reward_failures"] == result["rollout/env_failures"] == 0


def test_the_release_runner_finds_a_folder_by_name_and_passes_options_on():
    command = [sys.executable, ROOT / "release_tests/run.py", "--yaml-sub-dir=grpo"]
    ended = subprocess.run(
        [*command, "--framework=torch", "--set", "stop.x=soon"], capture_output=True, text=True
    )
    assert ended.returncode == 2 and "grpo/extraction.yaml: stop.x" in ended.stderr
