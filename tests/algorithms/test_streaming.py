"""Sampling ahead of the learner, by batches and as a stream, on a real runner actor."""

import os
import queue
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import ray

from rllib_llm.algorithms.runner_stream import Handover, RunnerStream
from rllib_llm.algorithms.sample_request import SampleRequest, Weights
from rllib_llm.algorithms.streams import Streams
from rllib_llm.envs import TextEnv
from rllib_llm.errors import RewardError
from rllib_llm.rollout.collector import CollectedGroups
from tests.agents import plain
from tests.algorithms import scores
from tests.algorithms.helpers import ROWS, has_learned, reset, rollouts_in, running, train
from tests.experiments.helpers import is_gone, wait_for
from tests.tiny import ALPHABET

pytestmark = pytest.mark.usefixtures("ray_cluster")
STREAMING = {"num_env_runners": 1, "max_staleness": 2, "streaming": True}
SMALL = {"num_unique_prompts_per_iter": 2, "generations_per_prompt": 2, "shuffle_dataset": False}


@pytest.fixture(scope="module")
def shared_actors(ray_cluster, tiny_model):
    with running(tiny_model, **STREAMING) as algorithm:
        yield algorithm


@pytest.fixture
def start(shared_actors, tiny_model, tmp_path):
    def started(**settings):
        reset(shared_actors, tiny_model, **STREAMING | {"rollout_dir": tmp_path} | settings)
        return shared_actors

    return started


def batches_in(folder):
    """The ids of each iteration's groups, which are their places in the order of prompts."""
    found = {}
    for row in rollouts_in(folder):
        found.setdefault(row["iteration"], set()).add(int(row["episode_id"].split("-")[0]))
    return [sorted(ids) for ids in found.values()]


def held_up_by(gate, opened_by=None):
    """Settings for two turns, between which the first row waits until the file `gate` exists."""

    class Gated(TextEnv):
        turn = 0

        def reset(self, *, seed=None, options=None):
            observation, info = super().reset(seed=seed, options=options)
            self.is_slow = "slow" in str(observation)
            if options["prompt"] == opened_by:
                gate.touch()
            return observation, info

        def step(self, action):
            self.turn += 1
            while self.is_slow and not gate.exists():
                time.sleep(0.01)
            return "go on", len(action) + self.turn, self.turn == 2, False, {}

    rows = [{"prompt": "slow"}, *ROWS * 5]
    one_token = {"stop_strings": [*ALPHABET, ">"]}
    return SMALL | one_token | {"env": Gated, "dataset": rows, "reward": None}


def test_overlap_keeps_its_bound_and_learns(start):
    results = train(start(streaming=False, lr=5e-3), 30)
    assert [result["rollout/staleness/max"] for result in results] == [0, 1] + [2] * 28
    assert has_learned(results) and results[5]["rollout/logprob_gap"] > 1e-3


def test_a_stream_keeps_its_bound_and_learns_through_evaluations(start, tmp_path):
    results = train(start(lr=5e-3, eval_dataset=ROWS[:2], evaluation_interval=15), 30)
    assert max(result["rollout/staleness/max"] for result in results) == 2
    assert has_learned(results) and results[-1]["evaluation/score/mean"] > 0.6
    assert results[0]["rollout/logprob_gap"] < 1e-5
    used = [number for batch in batches_in(tmp_path) for number in batch]
    assert len(set(used)) == 30 * 4 and set(used) >= set(range(28 * 4))
    assert {row["weight_version"] for row in rollouts_in(tmp_path / "evaluation")} == {0, 15, 30}


def test_a_slow_group_goes_on_with_newer_weights_and_is_waited_for(start, tmp_path):
    """The ninth prompt is the first to be held back until the second update."""
    results = train(start(**held_up_by(tmp_path / "gate", opened_by="task 7")), 3)
    assert results[2]["rollout/staleness/max"] == 2
    slow = [row for row in rollouts_in(tmp_path) if row["row_index"] == 0]
    assert [(row["iteration"], row["weight_versions"]) for row in slow] == [(3, [0, 2])] * 2


@pytest.mark.parametrize("streaming", [True, False])
def test_a_resume_plays_the_overtaken_prompts_and_no_other_again(start, tmp_path, streaming):
    settings = held_up_by(gate := tmp_path / "gate")
    train(algorithm := start(**settings), 2)
    checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
    gate.touch()
    algorithm = start(**settings, streaming=streaming)
    algorithm.restore_from_path(checkpoint)
    results = train(algorithm, 5)
    used = [number for batch in batches_in(tmp_path) for number in batch]
    assert 0 not in used[:4] and len(set(used)) == 14 and set(used) >= set(range(10))
    assert results[-1]["epochs"] == 14 / 51
    assert not any(result["rollout/dropped_prompts"] for result in results)


def test_tied_groups_are_replaced(start):
    results = train(start(**SMALL, reward=scores.ties_on_even_rows, dynamic_sampling=True), 4)
    assert results[-1]["num_sequences_trained_lifetime"] == 4 * 2 * 2
    assert sum(result["rollout/dropped_groups"] for result in results) >= 4
    assert max(result["rollout/staleness/max"] for result in results) <= 2


def test_what_an_agents_failure_leaves_is_ended_while_the_stream_goes_on(start, tmp_path):
    (folder := tmp_path / "children").mkdir()
    rows = [{"prompt": "raises", "folder": str(folder)}, *[{"prompt": "a", "returns": 1}] * 99]
    rows[4] = {"prompt": "waits", "file": str(gate := tmp_path / "gate"), "returns": 1}
    settings = SMALL | {"dataset": rows, "reward": None, "max_failure_ratio": 1}
    algorithm = start(**settings, agent=plain.does_as_told)
    algorithm.train()
    wait_for(lambda: len(list(folder.iterdir())) == 2)
    algorithm.train()
    children = [psutil.Process(int(file.name)) for file in folder.iterdir()]
    gate.touch()
    results = train(algorithm, 3)
    wait_for(lambda: all(map(is_gone, children)))
    assert [row["row_index"] for row in rollouts_in(tmp_path) if row["error"]] == [0, 0]
    assert results[-1]["critic/score/mean"] == 1


def test_failures_that_finish_first_do_not_stop_the_run(start):
    results = train(start(**SMALL, reward=scores.fails_on_the_first_two_rows), 3)
    assert results[0]["rollout/reward_failure_ratio"] == 1


@pytest.mark.parametrize(
    ("reward", "cause"),
    [(scores.never_a_number, "above max_failure_ratio"), (scores.one_score_in_all, "one_score")],
)
def test_a_broken_reward_stops_the_run_and_skips_no_prompt(start, tmp_path, reward, cause):
    def mended(completions, **_):
        return [1.0] * len(completions) if (tmp_path / "mended").exists() else reward(completions)

    mended.__name__ = reward.__name__
    algorithm = start(**SMALL, reward=mended)
    with pytest.raises(RewardError, match=cause):
        algorithm.train()
    (tmp_path / "mended").touch()
    train(algorithm, 3)
    assert sorted(n for batch in batches_in(tmp_path) for n in batch)[:2] == [0, 1]


@pytest.mark.slow
def test_a_dead_runners_groups_are_played_again(start, tmp_path):
    algorithm = start(**held_up_by(gate := tmp_path / "gate"))
    algorithm.train()
    [_, runner] = algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid())
    os.kill(runner, signal.SIGKILL)
    gate.touch()
    results = train(algorithm, 5)
    used = [number for batch in batches_in(tmp_path) for number in batch]
    assert len(set(used)) == 12 and set(used) >= set(range(6))
    assert results[-1]["rollout/runners_replaced"] == 1
    assert max(result["rollout/staleness/max"] for result in results) <= 2


def test_a_stream_that_never_rests_keeps_nothing_for_each_request():
    def forever(sampling):
        while True:
            yield []

    added = queue.SimpleQueue()
    rollout = SimpleNamespace(stream=forever, add=lambda *_: added.put(None))
    stream = RunnerStream(SimpleNamespace(begin_rollout=lambda _: rollout, take_weights=id))
    for _ in range(5):
        stream.exchange(SampleRequest(None, "train", [], None, Weights(), None), wait_s=0)
        added.get(timeout=60)
    queued = stream._thread._work_queue.qsize()
    stream.end()
    assert queued <= 1


class ScriptedRunners:
    """Runner 1 answers as it is told to, and runner 2 finishes whatever it is dealt."""

    def __init__(self, answer):
        self.answer, self.replaced = answer, []

    def healthy_ids(self):
        return [1, 2]

    def replace(self, id_, is_alive):
        self.replaced.append(id_)

    def call(self, id_, function, request, wait_s):
        if id_ == 1:
            return ray.put(self.answer)
        return ray.put(Handover([CollectedGroups([g]) for g in request.groups], set(), None))


@pytest.mark.parametrize(
    ("answer", "losses", "error"),
    [
        (Handover([], {0}, None), 4, "died or hung 5 times"),
        (Handover([], set(), None), 4, "died or hung 5 times"),
        (Handover([], {0}, RuntimeError("The engine broke.")), 1, "The engine broke"),
        (ray.exceptions.OutOfMemoryError("Ray has killed it."), 4, "They may lack memory"),
    ],
    ids=["hangs", "was restarted unnoticed", "crashes", "runs out of memory"],
)
def test_a_failing_runner_loses_only_its_own_groups_and_not_for_ever(answer, losses, error):
    runners = ScriptedRunners(answer)
    streams = Streams(runners, timeout_s=1e-9 if answer == Handover([], {0}, None) else 60)
    streams.template = SampleRequest(None, "train", [], None, Weights(), None)
    first, second = (SimpleNamespace(group_id=number) for number in (0, 1))
    for _ in range(losses):
        streams.deal([first, second])
        assert streams.poll() == ([CollectedGroups([second])], [first])
    assert runners.replaced == [1] * losses
    streams.deal([first])
    with pytest.raises(RuntimeError, match=error):
        streams.poll()
