"""Broken tasks on a real model, from `check --sample` and from a run's results."""

import json
import shutil
import string

import pytest

from rllib_llm.cli.main import main
from rllib_llm.reporting.hints import HintWatcher
from tests.algorithms.helpers import running, train

GRADERS = """
def tagged(completions, answer, **_):
    return [float(f"<answer>{a}</answer>" in text) for text, a in zip(completions, answer)]


def longest(completions, **_):
    return [len(text) / 100 for text in completions]


def raises(completions, **_):
    raise KeyError("oops")
"""
ENV = """
import gymnasium as gym


class Rude(gym.Env):
    def reset(self, *, seed=None, options=None):
        return "Say \\x1b[2J", {}

    def step(self, action):
        return "Again", 1.0, False, False, {}
"""


@pytest.fixture
def check(experiment, tmp_path, capsys):
    (tmp_path / "task" / "graders.py").write_text(GRADERS)
    (tmp_path / "task" / "rude.py").write_text(ENV)

    def run(config, *flags, code=0):
        file = experiment({"eval_dataset": None, "lr": 1e-5} | config)
        assert main(["check", file, *flags]) == code
        return capsys.readouterr().out

    return run


def test_check_shows_the_groups_that_a_run_begins_with(check, tiny_model, tmp_path):
    text = check({"reward": "graders.py:longest"}, "--sample", "4")
    assert text.count("reference  x") == 4 and "Length alone can win" in text
    with running(tiny_model) as algorithm:
        first = json.loads(algorithm.train()["sample"])
    group = text.partition("Group 1   ")[2].partition("Group 2")[0]
    assert group.startswith(first["prompt"]) and len(group.splitlines()) == 2 + 8
    assert f"{len(first['completion']) / 100:.3f}" in group


def test_check_names_a_cause_or_a_failure_before_any_training(check):
    assert "Raise max_response_tokens (now 4)" in check(
        {"reward": "graders.py:tagged"}, "--sample=2"
    )
    assert "16 of 16 episodes failed" in check(
        {"reward": "graders.py:raises"}, "--sample=2", code=1
    )


def test_check_plays_an_env_and_a_task_without_a_reward(check, tiny_model):
    config = {"env": "rude.py:Rude", "dataset": None, "reward": None, "max_turns": 2}
    config |= {"stop_strings": list(string.printable)}
    text = check(config | {"num_env_runners": 1}, "--sample=1")
    assert "(2 turns, out of turns)" in text and "\x1b" not in text
    config = {"reward": None, "advantage": "distillation", "teacher_model_id": tiny_model}
    assert "warning" not in check(config, "--sample=1").partition("Sampled")[2].partition("\n\n")[0]


def test_check_doubts_a_rate_far_from_the_usual(check, tiny_model, tmp_path):
    assert "lr (now 1e-6) is likely too low" in check({"lr": 1e-6, "lora_rank": 2})
    assert "lr (now" not in check({"lr": 3e-2})
    config = shutil.copytree(tiny_model, tmp_path / "wide") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 2**18}))
    assert "likely to damage" in check({"lr": 3e-2, "model_id": str(config.parent)})


def test_a_run_names_the_column_that_its_replies_hold(tiny_model):
    with running(tiny_model, max_response_tokens=1, lr=3e-2) as algorithm:
        train(algorithm, 10)
        state = algorithm.get_state()
    rows = [{"prompt": f"task {n}", "id": f"row-{n}", "label": "x"} for n in range(10)]
    settings = {"dataset": rows, "answer_key": "id", "reward": "exact_match"}
    with running(tiny_model, max_response_tokens=1, **settings) as algorithm:
        algorithm.set_state(state)
        watcher = HintWatcher()
        [hint] = [h for r in train(algorithm, 3) for h in watcher.update(r, r["config"])]
    assert hint.advice.endswith("Set answer_key (now id) to 'label'.")


def test_check_tries_out_the_curriculum(experiment, capsys):
    assert main(["check", experiment({"curriculum": "dificulty"})]) == 2
    assert "Did you mean 'difficulty'" in capsys.readouterr().err
