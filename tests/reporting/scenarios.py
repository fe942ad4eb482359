"""Tune runs for `capture`. None of them passes `verbose`."""

import json
import os
import time
from pathlib import Path

import pytest
from ray import tune
from ray.tune.callback import CallbackList

from rllib_llm import CuratedReporter
from rllib_llm.errors import ConfigError, RewardError
from rllib_llm.reporting.progress import ProgressWriter
from tests.reporting.results import language_model_result

ITERATIONS = 3
STOP = {"training_iteration": ITERATIONS}


def impala(folder):
    from ray.rllib.algorithms.impala import IMPALAConfig

    config = (
        IMPALAConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=50)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=100)
    )
    tune.run(
        "IMPALA", config=config, stop=STOP, storage_path=str(folder), callbacks=[CuratedReporter()]
    )


def grpo(folder):
    from tests.algorithms.helpers import ROWS, tiny_config

    config = tiny_config(os.environ["TINY_MODEL"], eval_dataset=ROWS[:2], evaluation_interval=2)
    tune.run(
        "GRPO", config=config, stop=STOP, storage_path=str(folder), callbacks=[CuratedReporter()]
    )


def ppo_in_a_tuner(folder):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=128, num_epochs=1)
    )
    tune.Tuner(
        "PPO",
        param_space=config,
        tune_config=tune.TuneConfig(metric="learners/default_policy/vf_loss", mode="min"),
        run_config=tune.RunConfig(
            stop=STOP, storage_path=str(folder), callbacks=[CuratedReporter()]
        ),
    ).fit()


class Imitation(tune.Trainable):
    """Reports what a language model's trial reports, and fails on request."""

    def setup(self, config):
        print("chatter from an actor")
        if config.get("fault") == "setup":
            raise ConfigError("There is no model [bold]x. Check model_id.")
        self.folder = self._storage.trial_fs_path
        self.progress = ProgressWriter(self.folder)

    def step(self):
        if self.config.get("fault") == "step":
            raise RewardError("The reward returned text.\nReturn numbers.")
        if self.config.get("fault") == "bug" and self.iteration == 1:
            raise KeyError("a bug")
        if self.iteration == ITERATIONS - 1 and "watched_file" in self.config:
            self.wait_until_progress_is_drawn(Path(self.config["watched_file"]))
        notes = ["3 prompts are dropped", "error: the grader raised\nZeroDivisionError"]
        result = language_model_result(
            self.iteration + 1,
            notes=json.dumps(notes if self.iteration == 0 else []),
            response_length__clip_ratio=0.95,
            rollout__tied_group_ratio=0.95,
            actor__grad_norm=self.config.get("lr", 1.5),
        )
        return {k: v for k, v in result.items() if k not in ("training_iteration", "time_total_s")}

    def wait_until_progress_is_drawn(self, terminal_output):
        self.progress.update("generate", 3, 8)
        deadline = time.monotonic() + 60
        while b"3/8" not in terminal_output.read_bytes() and time.monotonic() < deadline:
            time.sleep(0.05)

    def cleanup(self):
        self.progress.close()
        Path(self.folder, "model").mkdir(parents=True)


def one_imitation(folder, stop=STOP, **config):
    tune.run(
        Imitation,
        config={"max_response_tokens": 16, **config},
        stop=stop,
        storage_path=str(folder),
        callbacks=[CuratedReporter()],
    )


def watched_imitation(folder):
    misspelt = {**STOP, "num_token_lifetime": 10**9}
    one_imitation(folder, misspelt, watched_file=str(folder.with_suffix(".stdout")))


def sweep(folder, reporter=None):
    tune.run(
        Imitation,
        config={"lr": tune.grid_search([3e-5, 1e-5]), "seed": tune.choice([7]), "fixed": 1},
        metric="actor/grad_norm",
        mode="min",
        stop=STOP,
        storage_path=str(folder),
        callbacks=[reporter or CuratedReporter()],
    )


def wrapped_as_in_a_notebook(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AIR_NEW_OUTPUT", "0")
        sweep(folder, CallbackList([CuratedReporter()]))


def failing_sweep(folder):
    tune.run(
        Imitation,
        config={"fault": tune.grid_search(["setup", "step", "bug"])},
        stop=STOP,
        storage_path=str(folder),
        callbacks=[CuratedReporter()],
        raise_on_failed_trial=False,
    )
