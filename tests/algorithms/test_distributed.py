"""Real runner and learner actors, against one process doing the same."""

import contextlib
import os
import signal
import time

import psutil
import pytest
import ray
import torch

from rllib_llm import TextPPOConfig
from rllib_llm.algorithms import runners
from rllib_llm.algorithms.learner import TextLearner
from rllib_llm.algorithms.learners import LearnerLostError
from tests.algorithms.helpers import ROWS, running, samples_in, tensors_of, train
from tests.algorithms.scores import one_scored_in_the_fourth, varied_scores
from tests.experiments.helpers import wait_for
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.usefixtures("ray_cluster")
UNEVEN = {
    "reward": one_scored_in_the_fourth,
    "max_response_tokens": 20,
    "num_unique_prompts_per_iter": 1,
    "generations_per_prompt": 24,
    "max_tokens_per_micro_batch": 60,
    "kl_coeff": 0.1,
    "grad_clip": None,
    "lr": 1e-3,
}


def first_gradients(algorithm):
    """After one step, Adam's first moment is a tenth of the gradient."""
    result, state = algorithm.train(), tensors_of(algorithm, "optimizer")
    return result, {name: 10 * value for name, value in state.items() if name.endswith("exp_avg")}


def process_ids(algorithm):
    return algorithm.env_runner_group.foreach_env_runner(
        lambda runner: os.getpid(), local_env_runner=False
    )


@pytest.mark.parametrize(
    ("sharding", "rank"),
    [
        ("ddp", 0),
        ("fsdp", 0),
        pytest.param("fsdp", 2, marks=[pytest.mark.slow, pytest.mark.thorough]),
    ],
)
def test_two_learners_act_as_one_and_never_deadlock(tmp_path, sharding, rank):
    """One test, since starting the learners takes most of its time."""
    # Wide enough that some layers are our own CPU ones.
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 256)
    model = save_tiny_model(tmp_path / "start", **sizes, initializer_range=0.04)
    settings = UNEVEN | {"lora_rank": rank}
    learners = {"num_learners": 2, "sharding": sharding}
    with (
        running(model, TextPPOConfig, **settings) as one,
        running(model, TextPPOConfig, **settings, **learners) as two,
    ):
        (expected, gradients), (result, shared) = first_gradients(one), first_gradients(two)
        torch.testing.assert_close(shared, gradients, atol=1e-5, rtol=1e-4)
        for key in ("actor/grad_norm", "actor/loss", "actor/entropy", "critic/vf_loss"):
            assert result[key] == pytest.approx(expected[key], rel=1e-4)
        assert result["global_seqlen/balanced_max"] < 0.52 * result["perf/total_num_tokens"]

        for source, target in ((one, two), (two, one)):
            source.train()
            target.restore_from_path(source.save_to_path(tmp_path / "checkpoint"))
            for part in ("weights", "optimizer"):
                found, wanted = tensors_of(target, part), tensors_of(source, part)
                torch.testing.assert_close(found, wanted, atol=0, rtol=0)

        result = two.train()
        assert result["global_seqlen/balanced_min"] == 0  # one learner had nothing to do
        assert result["actor/grad_norm"] == pytest.approx(one.train()["actor/grad_norm"], 1e-4)
        two.export_pretrained(tmp_path / "model")
        assert (tmp_path / "model" / "model.safetensors").exists()

        ids = [each.get() for each in two.learner_group.foreach_learner(lambda it: os.getpid())]
        os.kill(ids[1], signal.SIGKILL)
        with pytest.raises(LearnerLostError):
            two.train()


@pytest.mark.slow
def test_learners_that_wait_for_a_failed_one_are_ended(tiny_model):
    """The failed one keeps its connections open, so gloo waits for it as NCCL would."""

    class Failing(TextLearner):
        def before_gradient_based_update(self, *, timesteps):
            if torch.distributed.get_rank() == 1:
                raise MemoryError("no room on this device")

    with running(tiny_model, num_learners=2, learner_class=Failing) as algorithm:
        ids = algorithm.learners.each(lambda it: os.getpid())
        start = time.monotonic()
        with pytest.raises(MemoryError, match="no room on this device"):
            algorithm.train()
        wait_for(lambda: not psutil.pid_exists(ids[0]))
        assert time.monotonic() - start < 60


@pytest.mark.slow
@pytest.mark.thorough
def test_runners_give_the_rollouts_of_one_process_even_when_they_die(tiny_model, tmp_path):
    order = tmp_path / "order"

    def obeys_orders(completion_ids, **_):
        """Runs below a runner, and kills that runner if the order names it."""
        with contextlib.suppress(FileNotFoundError):
            if (runner := int(order.read_text())) == os.getppid():
                order.unlink()
                os.kill(runner, signal.SIGKILL)
        return varied_scores(completion_ids)

    settings = {
        "reward": obeys_orders,
        "lr": 1e-3,
        "eval_dataset": ROWS[:3],
        "evaluation_interval": 5,
    }
    for count in (0, 1):
        folder = tmp_path / str(count)
        with running(
            tiny_model, **settings, num_env_runners=count, rollout_dir=folder
        ) as algorithm:
            train(algorithm, 5)
    with running(
        tiny_model, **settings, num_env_runners=2, rollout_dir=tmp_path / "2"
    ) as algorithm:
        train(algorithm, 2)
        order.write_text(str(process_ids(algorithm)[0]))  # while sampling
        assert algorithm.train()["rollout/runners_replaced"] == 1
        while len(ids := process_ids(algorithm)) < 2:
            algorithm.env_runner_group.probe_unhealthy_env_runners()
            time.sleep(0.2)
        for process in ids:  # while idle
            os.kill(process, signal.SIGKILL)
        results = train(algorithm, 2)
    assert all(result["rollout/logprob_gap"] < 1e-4 for result in results)
    for part in ("", "evaluation"):
        found = [samples_in(tmp_path / count / part) for count in "012"]
        assert found[0] == found[1] == found[2] != []


@pytest.mark.slow
@pytest.mark.thorough
def test_a_hung_or_broken_runner_is_replaced_and_a_users_error_is_passed_on(tiny_model):
    def breaks_its_contract(completions, trainer_state, **_):
        return [1.0] * (len(completions) if trainer_state.global_step < 3 else 1)

    back = []
    settings = {
        "reward": breaks_its_contract,
        "callbacks_on_env_runners_recreated": lambda env_runner_indices, **_: back.extend(
            env_runner_indices
        ),
    }
    with running(tiny_model, **settings, num_env_runners=2) as algorithm:
        algorithm.train()
        group = algorithm.env_runner_group
        group.foreach_env_runner_async(lambda runner: time.sleep(600), remote_worker_ids=[1])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runners, "MIN_TIMEOUT_S", 5)
            patch.setattr(runners, "TIMEOUT_FACTOR", 0)
            assert algorithm.train()["rollout/runners_replaced"] == 1
        group.foreach_env_runner(
            lambda runner: setattr(runner, "_engine", "broken"),
            local_env_runner=False,
            remote_worker_ids=[2],
        )
        result = algorithm.train()
        assert (result["rollout/runners_replaced"], result["num_episodes_lifetime"]) == (2, 96)
        with pytest.raises(ValueError, match="breaks_its_contract") as error:
            algorithm.train()
    assert not isinstance(error.value, ray.exceptions.RayError) and back
