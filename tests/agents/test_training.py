"""Agents, fresh contexts and mixes of them, through a whole algorithm."""

import gc
import json
import math
import threading

import psutil
import pytest
import yaml

from rllib_llm.cli.main import main
from rllib_llm.envs import TextEnv
from rllib_llm.errors import ConfigError, EnvError
from rllib_llm.rollout.chat import PLAIN_TEMPLATE
from rllib_llm.trajectory import Episode
from tests.agents import plain
from tests.algorithms.helpers import ROWS, rollouts_in, running, tiny_config, train
from tests.algorithms.scores import varied_scores
from tests.experiments.helpers import is_gone, lines_of
from tests.reporting.pages import groups_in
from tests.rollout.helpers import ScriptedEngine, play
from tests.tiny import ALPHABET, tiny_tokenizer

SMALL = {"generations_per_prompt": 2, "shuffle_dataset": False}
ONE_TOKEN_REPLIES = {"stop_strings": [*ALPHABET, ">"]}


def told(*orders, **columns):
    rows = [{"prompt": order, **columns} if isinstance(order, str) else order for order in orders]
    sizes = {"num_unique_prompts_per_iter": len(rows)}
    return SMALL | sizes | {"agent": plain.does_as_told, "dataset": rows}


def test_a_number_is_the_reward_and_a_text_or_the_last_reply_is_graded(tiny_model, tmp_path):
    def length(completions, **_):
        return [100 + len(text) for text in completions]

    rows = [{"prompt": "a", "returns": value} for value in (0.25, "four", "", None)]
    with running(tiny_model, **told(*rows), reward=length, rollout_dir=tmp_path) as algorithm:
        algorithm.train()
    *returned, last = rollouts_in(tmp_path)[::2]
    assert [row["score"] for row in returned] == [0.25, 104, 100]
    assert last["score"] == 100 + len(last["completion"])


def test_episodes_are_freed_without_waiting_for_the_garbage_collector(tiny_model):
    with running(tiny_model, **told({"prompt": "a", "returns": 1})) as algorithm:
        gc.disable()
        try:
            counts = []
            for _ in range(3):
                algorithm.train()
                counts.append(sum(type(value) is Episode for value in gc.get_objects()))
        finally:
            gc.enable()
    assert counts[1] == counts[2]


def test_failures_are_counted_and_leave_nothing_running(tiny_model, tmp_path):
    (folder := tmp_path / "children").mkdir()
    orders = "raises", "hangs", "loops", "insists", "silent", "garbles"
    returning = ({"prompt": "a", "returns": value} for value in (math.nan, 1))
    settings = told(*orders, *returning, folder=str(folder))
    settings |= {"env_timeout_s": 2, "max_turns": 2, "max_failure_ratio": 1, "reward": None}
    before = set(psutil.Process().children())
    with running(tiny_model, **settings, rollout_dir=tmp_path) as algorithm:
        result = algorithm.train()
        children = [int(file.name) for file in folder.iterdir()]
        assert len(children) == 4
        assert all(not psutil.pid_exists(n) or is_gone(psutil.Process(n)) for n in children)
    assert set(psutil.Process().children()) <= before
    assert "endpoint" not in [thread.name for thread in threading.enumerate()]
    errors = {row["row_index"]: row["error"] for row in rollouts_in(tmp_path)}
    causes = (
        "It went wrong",
        "env_timeout_s",
        "max_turns",
        "16 refusals",
        "no reply from the model at base_url. The last refusal: Only /v1/chat",
        "The last refusal: messages: Field required",
        "returned nan",
    )
    assert [cause in errors[n] for n, cause in enumerate(causes)] == [True] * 7, errors
    assert errors[7] is None and result["rollout/env_failures"] == 14


def test_the_process_is_ended_only_if_a_failure_has_left_something_in_it(tiny_model, tmp_path):
    settings = told("nothing", "thread", "task", "orphan", file=str(file := tmp_path / "pid"))
    settings |= {"agent": plain.fails_and_leaves, "num_unique_prompts_per_iter": 1}
    with running(tiny_model, **settings, max_failure_ratio=1) as algorithm:
        lives_on = [algorithm.train() and psutil.pid_exists(int(file.read_text())) for _ in "1234"]
    assert lives_on == [True, False, False, False]


def test_the_run_goes_on_after_the_agents_process_dies(tiny_model):
    settings = told("crashes", "fine", returns=1) | {"num_unique_prompts_per_iter": 1}
    with running(tiny_model, **settings, max_failure_ratio=1, reward=None) as algorithm:
        first, second = train(algorithm, 2)
    assert "exit code 3" in first["notes"]
    assert (first["rollout/env_failures"], second["critic/score/mean"]) == (2, 1)


@pytest.mark.parametrize(("value", "cause"), [({"a": 1}, "Return a finite"), ("a", "Set reward")])
def test_a_result_that_cannot_be_scored_stops_the_run(tiny_model, value, cause):
    settings = told("a", returns=value) | {"reward": None}
    with running(tiny_model, **settings) as algorithm, pytest.raises(EnvError, match=cause):
        algorithm.train()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"agent": lambda row, url: 0}, "'url'.*row, base_url, api_key, model"),
        ({"agent": 3}, "Give a function"),
        ({"agent": plain.appends, "tools": [len]}, "Remove env and tools"),
        ({"dataset": {"mix": [{"dataset": ROWS, "env": "nowhere", "name": "b"}]}}, "part b"),
    ],
)
def test_mistakes_are_found_at_build(tiny_model, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        tiny_config(tiny_model, **settings).build_algo()


def test_samples_do_not_depend_on_the_order_of_arrival(tiny_model, tmp_path):
    def samples(name, **settings):
        settings |= {"agent": plain.races, "reward": None, "rollout_dir": tmp_path / name}
        with running(tiny_model, **settings, num_unique_prompts_per_iter=2) as algorithm:
            algorithm.train()
        return sorted((row["episode_id"], row["token_ids"]) for row in rollouts_in(tmp_path / name))

    first = samples("all")
    assert first == samples("few", max_concurrent_episodes=5)
    assert len(first) == 2 * 8 * 4 and len({tuple(ids) for _, ids in first}) > 58


class StartsAfresh(TextEnv):
    turn = 0

    def step(self, action):
        self.turn += 1
        if self.turn == 1:
            shown = [
                plain.user("example"),
                {"role": "assistant", "content": "yes"},
                plain.user("now"),
            ]
            return shown, 0.5, False, False, {"new_context": True}
        return "go on", 0.0, self.turn == 3, False, {}


def test_a_new_context_without_a_token_fails_only_its_episode(tiny_model):
    class Forgets(TextEnv):
        def step(self, action):
            return "", 0.0, False, False, {"new_context": True}

    engine = ScriptedEngine([tiny_tokenizer().eos_token_id])
    [episode] = play(tiny_model, engine, Forgets, chat={"chat_template": PLAIN_TEMPLATE})
    assert "The messages are empty" in episode.env_error


def test_each_part_of_a_mix_is_played_its_own_way_and_reported_by_context(tiny_model, tmp_path):
    def look() -> str:
        return "nothing"

    def graded(completions, completion_ids, **_):
        assert not any("yes" in text for text in completions), "The model did not write that."
        return varied_scores(completion_ids)

    own = {}, {"tools": [look]}, {"env": StartsAfresh}, {"agent": plain.summarises}
    parts = [{"dataset": [{"prompt": "task"}], **player} for player in own]
    settings = SMALL | ONE_TOKEN_REPLIES | {"dataset": {"mix": parts}, "reward": graded}
    with running(tiny_model, **settings, rollout_dir=tmp_path / "rollouts") as algorithm:
        result = algorithm.train()
    assert result["rollout/logprob_gap"] < 1e-5 and result["rollout/env_failures"] == 0
    assert result["rollout/reward_failures"] == 0
    rows = [row for row in rollouts_in(tmp_path / "rollouts") if row["episode_id"].endswith("-0")]
    shapes = [(row["row_index"], sum(row["loss_mask"])) for row in rows]
    assert shapes == [(0, 1), (1, 1), (2, 1), (2, 2), (3, 2), (3, 1)]
    texts = [tiny_tokenizer().decode(row["token_ids"]) for row in rows]
    assert ["look;" in text for text in texts] == [False, True, False, False, False, False]
    assert texts[3].startswith("<|bos|><|start|>u\nexample") and "task" not in texts[5]
    assert rows[2]["turn_rewards"] == [0.5, 0, 0] and "yes" not in rows[2]["completion"]

    (tmp_path / "result.json").write_text(json.dumps(result, default=str))
    page = tmp_path / "page.html"
    assert main(["report", str(tmp_path), "--html", str(page)]) == 0
    shown = [str(episode["turns"]) for group in groups_in(page) for episode in group["episodes"]]
    later = [turns.split("Context 2 of 2")[1] for turns in shown if "Context 2 of 2" in turns]
    assert [("not sampled here" in text, "so far" in text) for text in later] == [
        *[(True, False)] * 2,
        *[(False, True)] * 2,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with_openai", "with_agents_sdk", "with_langgraph"])
def test_agents_on_real_clients_train(tiny_model, name):
    settings = {"agent": f"tests.agents.clients:{name}", "num_unique_prompts_per_iter": 1}
    with running(tiny_model, **settings, reward=varied_scores) as algorithm:
        result = algorithm.train()
    assert result["rollout/env_failures"] == 0 and result["actor/grad_norm"] > 0
    assert result["rollout/logprob_gap"] < 1e-5


SUBPROCESS_AGENT = """
import subprocess, sys

PROGRAM = "import sys; from tests.agents.plain import appends; "
PROGRAM += "print(appends({'prompt': sys.argv[1]}, *sys.argv[2:]))"

def play(row, base_url, api_key):
    command = [sys.executable, "-c", PROGRAM, row["prompt"], base_url, api_key]
    return float(subprocess.check_output(command, cwd=row["root"]))
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_a_subprocess_trains_under_tune_with_two_runners_and_resumes(
    ray_cluster, tiny_model, tmp_path, pytestconfig
):
    (tmp_path / "mine.py").write_text(SUBPROCESS_AGENT)
    rows = [row | {"root": str(pytestconfig.rootpath)} for row in ROWS[:2]]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    config = {"model_id": tiny_model, "agent": "mine.py:play", "max_response_tokens": 4}
    config |= dict.fromkeys(("dataset", "eval_dataset"), "rows.json") | SMALL
    config |= {"num_unique_prompts_per_iter": 2, "num_env_runners": 2}
    experiment = {"run": "GRPO", "stop": {"training_iteration": 1}, "config": config}
    (file := tmp_path / "agent.yaml").write_text(yaml.safe_dump({"agent": experiment}))
    command = [str(file), "--output", str(tmp_path / "runs")]
    assert main(["check", *command]) == main(["train", *command]) == 0
    assert main(["train", *command, "--resume", "--set", "stop.training_iteration=2"]) == 0
    results = lines_of(tmp_path / "runs" / "agent" / "trial_00000" / "result.json")
    assert [result["num_env_steps_sampled_lifetime"] for result in results] == [12, 24]
    assert all(r["evaluation/score/mean"] > 0 == r["evaluation/num_failures"] for r in results)
