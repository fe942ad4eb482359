"""Curricula: on the real prompt source and collector with made-up scores, and in real runs."""

import itertools
import json
import random
import runpy
import threading
from collections import Counter
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest

from rllib_llm.errors import ConfigError, DataError
from rllib_llm.rollout.collector import CollectedGroups, RolloutCollector
from rllib_llm.task.prompt_source import PromptSource
from rllib_llm.task.task import Task
from rllib_llm.trajectory import Episode, Grade, Group
from tests.algorithms import scores
from tests.algorithms.helpers import reset, rollouts_in, running, samples_in, tiny_config, train

EXAMPLE = Path(__file__).parents[2] / "examples/custom_curriculum.py"


def rows(count, **columns):
    return [{"prompt": f"task {number}", "answer": "x", **columns} for number in range(count)]


def one_in_five(row):
    return row.index % 5 == 0


def scored(prompt, is_useful, error=None):
    grades = Grade(1.0), Grade(0.0 if is_useful else 1.0, error=error)
    episodes = [Episode(n, sequences=["tokens"], grade=grade) for n, grade in enumerate(grades)]
    return Group(prompt.group_id, prompt.row, episodes)


class Run:
    """The steps of an iteration that concern prompts. `is_useful` stands in for the model."""

    def __init__(self, config, is_useful=one_in_five):
        self.source, self.is_useful = PromptSource(Task(config), config), is_useful
        self.collector = RolloutCollector(config, lambda: self.play, lambda groups: None)

    def play(self, split, prompts):
        return CollectedGroups([scored(prompt, self.is_useful(prompt.row)) for prompt in prompts])

    def step(self, before_observing=lambda: None):
        groups = self.collector.collect(self.source.draw()).sampled
        before_observing()
        self.source.observe(groups)
        return [group.row.index for group in groups]

    def steps(self, count):
        return [self.step() for _ in range(count)]

    def state(self):
        return json.loads(json.dumps(self.source.get_state()))

    def resumed(self, state):
        self.source.set_state(state)
        return self


@pytest.fixture
def start(tiny_model):
    runs = []

    def started(is_useful=one_in_five, **settings):
        usual = {"curriculum": "difficulty", "dataset": rows(200), "num_unique_prompts_per_iter": 8}
        runs.append(Run(tiny_config(tiny_model, **usual | settings).resolved, is_useful))
        return runs[-1]

    yield started
    for run in runs:
        run.collector.close()


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def share(batches, has_property):
    return np.mean([has_property(index) for index in flat(batches)])


@pytest.mark.parametrize("size", [50, 20_000])
def test_most_groups_are_useful_where_four_prompts_in_five_tie(start, size):
    run = start(dataset=rows(size))
    batches = run.steps(40)
    assert share(batches, lambda index: index % 5 == 0) > 0.55
    assert all(len(set(batch)) == 8 for batch in batches)
    assert 0 < run.source.metrics["curriculum/replaced_ratio"] <= 1


def test_where_nothing_ties_the_order_is_hardly_changed(start):
    chosen, plain = (
        flat(start(lambda row: True, curriculum=name, dataset=rows(1000)).steps(30))
        for name in ("difficulty", None)
    )
    assert np.mean(np.equal(chosen, plain)) > 0.95


def test_every_prompt_keeps_a_chance_and_a_change_is_noticed(start):
    run = start(dataset=rows(50))
    run.steps(30)
    assert len(set(flat(run.steps(150)))) == 50
    run.is_useful = lambda row: row.index % 5 == 1
    run.steps(50)
    assert share(run.steps(10), lambda index: index % 5 == 1) > 0.55


def test_unseen_rows_are_judged_by_their_source(start):
    dataset = rows(7000, data_source="hard") + rows(3000, data_source="right")
    drawn = set(flat(start(lambda row: row.source == "right", dataset=dataset).steps(40)))
    assert len(drawn) > 240 and share([drawn], lambda index: index >= 7000) > 0.65


def test_old_evidence_is_forgotten_so_the_state_stops_growing(start):
    run = start(dataset=rows(5000), curriculum_config={"half_life": 2})
    sizes = [len(json.dumps(run.steps(20) and run.state())) for _ in range(4)]
    assert max(sizes) < 1.5 * sizes[0] < 5000


def test_a_row_that_breaks_its_grader_is_not_sought_out(start):
    run = start()
    run.play = lambda split, prompts: CollectedGroups(
        [scored(prompt, one_in_five(prompt.row), error="boom") for prompt in prompts]
    )
    assert share(run.steps(40), lambda index: index % 5 == 0) < 0.3


@pytest.mark.parametrize("weight", [3, [[0, 0], [100, 3]]])
def test_the_weights_of_a_mix_hold(start, weight):
    parts = [(rows(100), weight), (rows(100), 0), (rows(100), 1)]
    dataset = {"mix": [{"dataset": own, "weight": w} for own, w in parts]}
    chosen, plain = (
        start(lambda row: row.part and one_in_five(row), curriculum=name, dataset=dataset).steps(60)
        for name in ("difficulty", None)
    )
    assert [index // 100 for index in flat(chosen)] == [index // 100 for index in flat(plain)]
    assert share([[i for i in flat(chosen) if i >= 200]], lambda index: index % 5 == 0) > 0.4


@pytest.mark.parametrize("ahead", [{}, {"max_staleness": 2, "num_env_runners": 1}])
@pytest.mark.parametrize("num_fitting", [3, 8])
def test_a_batch_repeats_a_prompt_only_if_too_few_fit(start, num_fitting, ahead):
    dataset = rows(num_fitting) + [{"prompt": "long " * 20, "answer": "x"}] * 3
    run = start(dataset=dataset, max_prompt_tokens=40, **ahead)
    assert all(set(batch) == set(range(num_fitting)) for batch in run.steps(6))
    assert run.source.position > 6 * 8


@pytest.mark.parametrize("dynamic_sampling", [False, True])
@pytest.mark.parametrize("staleness", [0, 2])
def test_draws_depend_neither_on_timing_nor_on_a_resume(start, staleness, dynamic_sampling):
    settings = {
        "dataset": rows(190) + [{"prompt": "long " * 20, "answer": "x"}] * 10,
        "max_prompt_tokens": 40,
        "max_staleness": staleness,
        "num_env_runners": 1,
        "dynamic_sampling": dynamic_sampling,
        "max_sampling_rounds": 2,
    }
    early, batches, states = start(**settings), [], []
    for _ in range(12):  # Its thread has drawn all that it can before each batch is observed.
        batches.append(early.step(lambda: wait(early.collector._ahead)))
        states.append(early.state())

    late, turns = start(**settings), threading.Semaphore(0)
    fill = late.collector._fill_batch
    late.collector._fill_batch = lambda *given: turns.acquire(timeout=5) and fill(*given)
    for batch, state in zip(batches, states, strict=True):  # Its thread draws at the last moment.
        turns.release()
        assert (late.step(), late.state()) == (batch, state)
    turns.release(staleness + 1)

    resumed = start(**settings).resumed(states[5])
    assert resumed.steps(6) == batches[6:] and resumed.state() == states[-1]
    assert batches != start(**settings, curriculum=None).steps(12)
    assert batches != start(**settings, seed=1).steps(12)


@pytest.mark.parametrize("streams_on", [True, False])
def test_a_stream_that_is_resumed_neither_loses_nor_repeats_a_draw(start, streams_on):
    settings = {"max_staleness": 2, "num_env_runners": 1}
    run, rng, in_play = start(**settings, streaming=True), random.Random(0), []
    for _ in range(10):
        in_play += itertools.islice(run.source.draw(), 24 - len(in_play))
        assert len({prompt.row.index for prompt in in_play}) == 24
        rng.shuffle(in_play)
        run.source.observe([scored(prompt, one_in_five(prompt.row)) for prompt in in_play[:8]])
        del in_play[:8]
    assert run.state()["overtaken"]
    stream = start(**settings, streaming=streams_on).resumed(run.state()).source.draw()
    assert list(itertools.islice(stream, 16)) == sorted(in_play, key=lambda p: p.group_id)
    assert next(stream).group_id == 10 * 8 + 16


def test_a_resume_with_other_rows_or_another_curriculum_keeps_only_the_position(start):
    ahead = {"max_staleness": 1, "num_env_runners": 1}
    (run := start(**ahead)).steps(10)
    (plain := start(curriculum=None)).steps(10)
    assert plain.state() == {"position": 80} and plain.source.metrics == {}
    assert run.state()["curriculum"]["chosen"]
    for change in ({"dataset": rows(20)}, {"curriculum": None}, {"curriculum": Countdown}):
        changed = start(**ahead, **change).resumed(run.state())
        assert changed.steps(3) == start(**ahead, **change).resumed(plain.state()).steps(3)
    used = start()
    used.steps(5)
    assert used.resumed(plain.state()).steps(3) == start().resumed(plain.state()).steps(3)


class Countdown:
    """Its state changes as it chooses."""

    def __init__(self, rows, step=1):
        self.next, self.step = len(rows), step

    def choose(self, proposed, allowed, pending, rng):
        self.next = (self.next - self.step) % len(allowed)
        return np.int64(self.next)

    def observe(self, groups):
        pass

    def get_state(self):
        return self.next

    def set_state(self, state):
        self.next = state


def test_an_iteration_that_broke_off_draws_the_same_prompts_again(start):
    run = start(curriculum=Countdown, curriculum_config={"step": 2})
    assert run.step() == list(range(198, 182, -2))
    list(itertools.islice(run.source.draw(), 5))
    assert run.resumed(run.state()).step() == list(range(182, 166, -2))


def test_the_example_lets_in_a_level_once_the_one_before_is_solved(start):
    dataset = list(runpy.run_path(str(EXAMPLE))["sums"]())
    run = start(
        lambda row: row.columns["level"] > 1, curriculum=f"{EXAMPLE}:Ladder", dataset=dataset
    )
    levels = [{dataset[index]["level"] for index in batch} for batch in run.steps(5)]
    assert levels[0] == {1} and set().union(*levels[1:]) == {1, 2}


def faulty(**methods):
    return {"curriculum": type("Faulty", (Countdown,), methods)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"curriculum": "dificulty"}, "Did you mean 'difficulty'?"),
        ({"curriculum": Countdown([])}, "must be null, difficulty, a class, or file.py:Class"),
        ({"curriculum_config": {"halflife": 3}}, "Did you mean 'half_life'?"),
        ({"curriculum_config": {"half_life": 0}}, "half_life is 0, but must be"),
        ({"curriculum_config": {"min_chance": "all"}}, "min_chance is 'all', but must be"),
        ({"generations_per_prompt": 1, "advantage": "reinforce_plus_plus"}, "of one always ties"),
        ({"dataset": None, "reward": None, "env": "rllib_llm.envs:TextEnv"}, "this env has none"),
        (faulty(__init__=lambda self: None), "is made as Faulty(rows, **curriculum_config)"),
        (faulty(__init__=lambda self, rows: rows[0].columns["level"]), "KeyError: 'level'"),
        (faulty(observe=None), "Faulty needs the method observe(self, groups)"),
        (faulty(choose=lambda self: 0), "choose(self, proposed, allowed, pending, rng)"),
        (faulty(choose=lambda *_: None), "Faulty.choose returned None"),
        (faulty(choose=lambda *_: 200), "`allowed`, which was range(0, 200)"),
        (faulty(get_state=lambda self: {1}), "what JSON cannot hold: Object of type set"),
        (faulty(get_state=lambda self: [{7: 0.5}]), "the key 7 is not text"),
        (faulty(set_state=lambda self, state: None), "does not restore what get_state returned"),
    ],
)
def test_a_mistake_is_named_before_training(start, settings, cause):
    with pytest.raises(ConfigError) as refusal:
        start(**settings)
    assert cause in str(refusal.value)


def test_a_state_that_cannot_be_saved_is_named_in_the_first_iteration(start):
    run = start(**faulty(observe=lambda self, groups: setattr(self, "next", np.zeros(2))))
    with pytest.raises(ConfigError, match="JSON cannot hold: Object of type ndarray"):
        run.step()


def test_a_curriculum_that_insists_on_a_long_prompt_is_stopped(start, monkeypatch):
    monkeypatch.setattr("rllib_llm.task.prompt_source.MAX_DROPPED_IN_A_ROW", 20)
    dataset = [{"prompt": "long " * 20, "answer": "x"}, *rows(5)]
    with pytest.raises(DataError, match="Every prompt that the curriculum chose is too long"):
        start(**faulty(choose=lambda *_: 0), dataset=dataset, max_prompt_tokens=40).step()


def test_arguments_without_a_curriculum_get_a_note(tiny_model):
    config = tiny_config(tiny_model, curriculum_config={"half_life": 3}).resolved
    PromptSource(task := Task(config), config)
    assert task.notes == ["curriculum_config has no effect, since curriculum is not set."]


REAL = {"dataset": rows(20), "reward": scores.ties_on_even_rows, "generations_per_prompt": 2}


def test_a_real_run_resumes_exactly_and_can_drop_its_curriculum(tiny_model, tmp_path):
    settings = REAL | {"curriculum": "difficulty", "rollout_dir": tmp_path / "whole"}
    with running(tiny_model, **settings) as algorithm:
        train(algorithm, 6)
        checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
        results = train(algorithm, 6)
        reset(algorithm, tiny_model, **settings | {"rollout_dir": tmp_path / "resumed"})
        algorithm.restore_from_path(checkpoint)
        train(algorithm, 6)
        reset(algorithm, tiny_model, **REAL)
        algorithm.restore_from_path(checkpoint)
        without = algorithm.train()
    assert samples_in(tmp_path / "resumed") == samples_in(tmp_path / "whole")[6 * 4 * 2 :]
    assert np.mean([result["rollout/tied_group_ratio"] for result in results]) < 0.35
    assert any(result["curriculum/replaced_ratio"] for result in results)
    assert "curriculum from 'difficulty' to None" in without["notes"]
    assert without["epochs"] == 7 * 4 / 20 and "curriculum/replaced_ratio" not in without


@pytest.mark.slow
@pytest.mark.thorough
def test_a_real_runner_that_samples_ahead_resumes_with_its_prompts(
    ray_cluster, tiny_model, tmp_path
):
    def draws(folder):
        first = (row for row in rollouts_in(tmp_path / folder) if row["episode_id"].endswith("-0"))
        return [(int(row["episode_id"].split("-")[0]), row["row_index"]) for row in first]

    settings = REAL | {"curriculum": "difficulty", "num_env_runners": 1, "max_staleness": 2}
    with running(tiny_model, **settings, rollout_dir=tmp_path / "whole") as algorithm:
        train(algorithm, 5)
        checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
        train(algorithm, 6)
        for folder, streaming in (("overlap", False), ("stream", True)):
            reset(
                algorithm,
                tiny_model,
                **settings,
                streaming=streaming,
                rollout_dir=tmp_path / folder,
            )
            algorithm.restore_from_path(checkpoint)
            train(algorithm, 6)
    assert draws("overlap") == draws("whole")[20:]
    counts = Counter(position for position, _ in draws("stream"))
    assert len(counts) == 24 and counts.keys() >= set(range(20, 36))
    assert sorted(draws("stream"))[:8] == draws("whole")[20:28]
