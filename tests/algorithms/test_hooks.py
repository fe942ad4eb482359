"""RLlib's hooks take effect, and an override that cannot is never ignored in silence."""

import dataclasses
import json
import math
import statistics

import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_llm import GRPO, DAPOConfig, GRPOConfig, TextLearner, TextPPOConfig
from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.algorithms.hooks import methods_of
from rllib_llm.algorithms.rl_module import TextRLModule
from rllib_llm.envs import TextEnv
from rllib_llm.errors import ConfigError
from rllib_llm.modeling.self_check import passes_self_check
from tests.algorithms.helpers import ROWS, rollouts_in, running, tensors_of, tiny_config, train
from tests.algorithms.scores import ties_on_even_rows, varied_scores

pytestmark = pytest.mark.usefixtures("ray_cluster")
PLAIN = {"reward": varied_scores, "grad_clip": None, "max_tokens_per_micro_batch": 30}


class EntropyBonus(TextLearner):
    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        loss = super().compute_loss_for_module(
            module_id=module_id, config=config, batch=batch, fwd_out=fwd_out
        )
        self.metrics.log_value((module_id, "tokens"), len(fwd_out["logprobs"]), reduce="sum")
        return loss - config.learner_config_dict["bonus"] * fwd_out["entropy"].mean()


def learner_with(make_optimizer, lr_or_lr_schedule=None):
    class OwnOptimizer(TextLearner):
        def configure_optimizers_for_module(self, module_id, config=None):
            params = self.get_parameters(self.module[module_id])
            self.register_optimizer(
                module_id=module_id,
                optimizer=make_optimizer(params),
                params=params,
                lr_or_lr_schedule=lr_or_lr_schedule,
            )

    return OwnOptimizer


def first_step(model, kind=GRPOConfig, **settings):
    """The result and the gradient, which is ten times Adam's first moment."""
    with running(model, kind, **PLAIN | settings) as algorithm:
        result, state = algorithm.train(), tensors_of(algorithm, "optimizer")
    return result, {name: 10 * value for name, value in state.items() if name.endswith("exp_avg")}


def distance_moved(algorithm):
    before, result, after = tensors_of(algorithm), algorithm.train(), tensors_of(algorithm)
    return math.hypot(*((after[name] - before[name]).norm() for name in before)), result


@pytest.mark.parametrize("budget", [30, 999])
def test_a_mean_added_to_the_loss_covers_every_token_for_any_micro_batch(tiny_model, budget):
    expected, wanted = first_step(tiny_model, reward=ties_on_even_rows, entropy_coeff=0.3)
    result, found = first_step(
        tiny_model,
        reward=ties_on_even_rows,
        learner_class=EntropyBonus,
        learner_config_dict={"bonus": 0.3},
        max_tokens_per_micro_batch=budget,
    )
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-4)
    assert result["actor/loss"] == pytest.approx(expected["actor/loss"], rel=1e-4)
    assert result["rollout/tied_group_ratio"] > 0
    assert result["learners/default_policy/tokens"] == 32 * result["response_length/mean"]


def test_a_loss_may_be_written_from_the_batch_alone_or_change_the_batch(tiny_model):
    class Reinforce(TextLearner):
        def compute_loss_for_module(self, *, batch, fwd_out, **_):
            return -(batch["loss_weights"] * batch["advantages"] * fwd_out["logprobs"]).sum()

    class Doubled(TextLearner):
        def compute_loss_for_module(self, *, batch, **others):
            doubled = batch | {"advantages": 2 * batch["advantages"]}
            return super().compute_loss_for_module(batch=doubled, **others)

    _, stock = first_step(tiny_model, loss_aggregation="sequence_mean")
    for learner, factor in ((Reinforce, 1), (Doubled, 2)):
        _, found = first_step(tiny_model, loss_aggregation="sequence_mean", learner_class=learner)
        wanted = {name: factor * gradient for name, gradient in stock.items()}
        torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-4)


def test_postprocess_gradients_gets_the_whole_gradient_and_super_clips_it(tiny_model):
    class Negated(TextLearner):
        def postprocess_gradients(self, gradients_dict):
            negated = {weight: -gradient for weight, gradient in gradients_dict.items()}
            return super().postprocess_gradients(negated)

    expected, stock = first_step(tiny_model, grad_clip=0.01)
    result, found = first_step(tiny_model, grad_clip=0.01, learner_class=Negated)
    torch.testing.assert_close(found, {name: -g for name, g in stock.items()}, atol=1e-9, rtol=1e-4)
    assert result["actor/grad_norm"] == expected["actor/grad_norm"] > 0.01


def test_a_gradient_that_a_hook_spoils_is_skipped(tiny_model):
    class Spoils(TextLearner):
        def postprocess_gradients_for_module(self, *, module_gradients_dict, **_):
            return {weight: gradient / 0 for weight, gradient in module_gradients_dict.items()}

    with running(tiny_model, **PLAIN, learner_class=Spoils) as algorithm:
        distance, result = distance_moved(algorithm)
    assert distance == 0 and result["actor/skipped_updates"] == 1


@pytest.mark.parametrize(
    ("registered", "settings", "rates"),
    [
        (None, {}, [0.1, 0.1]),
        (0.3, {"lr_warmup_steps": 2}, [0.1, 0.2]),
        ([[0, 0.1], [64, 0.3]], {}, [0.1, 0.2]),
    ],
)
def test_an_own_optimiser_is_stepped_at_its_scheduled_rate(tiny_model, registered, settings, rates):
    learner = learner_with(lambda params: torch.optim.SGD(params, lr=0.1), registered)
    with running(tiny_model, **PLAIN, **settings, learner_class=learner) as algorithm:
        for rate in rates:
            distance, result = distance_moved(algorithm)
            assert result["actor/lr"] == pytest.approx(rate)
            assert distance == pytest.approx(rate * result["actor/grad_norm"], rel=1e-3)


class CountingSGD(torch.optim.SGD):
    """Keeps a Python number in its state, as many optimisers outside torch do."""

    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
            weight.mul_(1 - 1e-3 * count)


@pytest.mark.parametrize("make", [torch.optim.Adagrad, lambda p: CountingSGD(p, momentum=0.9)])
def test_an_own_optimiser_and_its_schedule_resume_exactly(tiny_model, tmp_path, make):
    settings = PLAIN | {"learner_class": learner_with(make, [[0, 0.01], [200, 0.05]])}
    with running(tiny_model, **settings) as whole, running(tiny_model, **settings) as resumed:
        train(whole, 2)
        resumed.restore_from_path(whole.save_to_path(tmp_path))
        assert whole.train()["actor/lr"] == resumed.train()["actor/lr"]
        for part in ("weights", "optimizer"):
            found, wanted = tensors_of(resumed, part), tensors_of(whole, part)
            torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    with running(tiny_model, **PLAIN) as stock:
        stock.restore_from_path(tmp_path)
        assert "the optimiser, which starts afresh" in stock.train()["notes"]


def test_an_optimiser_over_some_weights_moves_only_those(tiny_model):
    with running(
        tiny_model, **PLAIN, learner_class=learner_with(lambda p: torch.optim.SGD(p[:1], lr=0.1))
    ) as algorithm:
        before, _, after = tensors_of(algorithm), train(algorithm, 2), tensors_of(algorithm)
    assert [name for name in before if not before[name].equal(after[name])] == [
        "model.model.embed_tokens.weight"
    ]


def test_an_optimiser_over_weights_that_no_checkpoint_holds_is_refused(tiny_model):
    outside = torch.nn.Parameter(torch.zeros(1))
    learner = learner_with(lambda params: torch.optim.SGD([*params, outside]))
    with pytest.raises(ConfigError, match="weights of its module alone"):
        tiny_config(tiny_model, learner_class=learner).build_algo()


def test_the_hooks_around_an_update_run_once_each_and_may_set_the_rate(tiny_model):
    calls = []

    class Halves(TextLearner):
        def before_gradient_based_update(self, *, timesteps):
            calls.append("before")

        def after_gradient_based_update(self, *, timesteps):
            super().after_gradient_based_update(timesteps=timesteps)
            calls.append(timesteps["num_env_steps_sampled_lifetime"])
            self.get_optimizer().param_groups[0]["lr"] /= 2

    with running(tiny_model, learner_class=Halves, num_batches_per_update=2) as algorithm:
        assert [result["actor/lr"] for result in train(algorithm, 2)] == [0.01, 0.005]
    assert calls == ["before", 32, "before", 64]


class LogsEpisodes(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger, **_):
        metrics_logger.log_value("return", episode.get_return(), reduce="sum")
        metrics_logger.log_value("episodes", 1, reduce="sum")


@pytest.mark.parametrize("runners", [0, 1])
def test_what_callbacks_log_reaches_the_result(tiny_model, runners):
    def count(*, samples, env_runner, metrics_logger, **_):
        metrics_logger.log_value("samples", len(samples), reduce="sum")
        metrics_logger.log_value("held_out", env_runner.config.in_evaluation, reduce="max")

    settings = {"eval_dataset": ROWS[:3], "evaluation_interval": 1, "overlong_buffer_tokens": 2}
    config = tiny_config(
        tiny_model, DAPOConfig, **settings, reward=ties_on_even_rows, num_env_runners=runners
    )
    algorithm = config.callbacks(LogsEpisodes, on_sample_end=count).build_algo()
    try:
        first, result = train(algorithm, 2)
    finally:
        algorithm.stop()
    played = result["num_episodes_lifetime"] - first["num_episodes_lifetime"]
    assert result["env_runners/episodes"] == result["env_runners/samples"] == played > 32
    score = result["rollout/unfiltered_score/mean"]
    assert result["env_runners/return"] == pytest.approx(played * score)
    assert result["evaluation/env_runners/episodes"] == 3
    score = result["evaluation/score/mean"]
    assert result["evaluation/env_runners/return"] == pytest.approx(3 * score)
    assert (result["env_runners/held_out"], result["evaluation/env_runners/held_out"]) == (0, 1)


def test_a_callback_gets_an_rllib_episode_of_text(tiny_model, tmp_path):
    class Pays(TextEnv):
        def step(self, action):
            return "again", 0.5, False, False, {}

    seen = []
    settings = {"env": Pays, "max_turns": 2, "max_response_tokens": 60, "rollout_dir": tmp_path}
    with running(
        tiny_model, **settings, callbacks_on_episode_end=lambda episode, **_: seen.append(episode)
    ) as algorithm:
        algorithm.train()
    for episode, row in zip(seen, rollouts_in(tmp_path), strict=True):
        assert isinstance(episode, SingleAgentEpisode) and episode.is_done
        assert (episode.id_, episode.row.index) == (row["episode_id"], row["row_index"])
        assert episode.get_return() == pytest.approx(row["score"])
        assert episode.messages == json.loads(row["messages"])
        assert "\n".join(episode.get_actions()) == row["completion"]
        assert episode.get_observations()[:-1] == [row["prompt"], "again"][: len(episode)]
    assert 1 < statistics.mean(map(len, seen)) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [pytest.param("ddp", marks=pytest.mark.thorough), "fsdp"])
def test_hooks_on_two_learners_act_as_on_one(tiny_model, sharding):
    class All(EntropyBonus, learner_with(torch.optim.Adam, 1e-3)):
        def postprocess_gradients(self, gradients_dict):
            return super().postprocess_gradients({w: -g for w, g in gradients_dict.items()})

    settings = {"learner_class": All, "learner_config_dict": {"bonus": 0.3}, "grad_clip": 0.1}
    expected, wanted = first_step(tiny_model, TextPPOConfig, **settings)
    result, found = first_step(
        tiny_model, TextPPOConfig, **settings, num_learners=2, sharding=sharding
    )
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-4)
    for key in ("actor/loss", "learners/default_policy/tokens"):
        assert result[key] == pytest.approx(expected[key], rel=1e-4)


CLASSES = {
    "_learner_class": (TextLearner, TorchLearner),
    "env_runner_cls": (TextEnvRunner, EnvRunner),
    "module": (TextRLModule, TorchRLModule),
    "algo_class": (GRPO, Algorithm),
}


def overriding(model, key, name):
    mine = type("Mine", CLASSES[key][:1], {name: lambda *args, **kwargs: None})

    class WithMyModule(GRPOConfig):
        def get_default_rl_module_spec(self):
            return dataclasses.replace(super().get_default_rl_module_spec(), module_class=mine)

    if key == "module":
        return tiny_config(model, WithMyModule)
    config = tiny_config(model)
    setattr(config, key, mine)
    return config


@pytest.mark.parametrize(
    ("key", "name", "advice"),
    [
        ("_learner_class", "compute_gradients", "postprocess_gradients"),
        ("_learner_class", "apply_gradients", "configure_optimizers_for_module"),
        ("_learner_class", "_uncompiled_update", "compute_loss_for_module"),
        ("_learner_class", "should_module_be_updated", "compute_loss_for_module"),
        ("env_runner_cls", "make_env", "Set env"),
        ("module", "_forward_exploration", "policy"),
        ("algo_class", "_evaluate_with_fixed_duration", "evaluate"),
    ],
)
def test_an_override_that_is_never_called_is_refused_with_what_to_use(key, name, advice):
    with pytest.raises(ConfigError, match=f"Mine overrides {name}, .*{advice}"):
        overriding("model", key, name).build_algo()


def test_a_hook_that_a_later_rllib_adds_is_refused_too(monkeypatch):
    monkeypatch.setattr(TorchLearner, "new_hook", lambda self: None, raising=False)
    with pytest.raises(ConfigError, match="overrides new_hook"):
        overriding("model", "_learner_class", "new_hook").validate()


def test_no_method_that_is_refused_is_one_that_runs(tiny_model, tmp_path, monkeypatch):
    refused, called = [], []
    for key, (ours, base) in CLASSES.items():
        for name in methods_of(base):
            try:
                overriding(tiny_model, key, name).validate()
            except ConfigError:
                refused.append((ours, name))
    for ours, name in refused:
        monkeypatch.setattr(ours, name, lambda *_, name=name, **__: called.append(name))
    with running(tiny_model, eval_dataset=ROWS[:1], evaluation_interval=1) as algorithm:
        algorithm.train()
        algorithm.restore(algorithm.save(str(tmp_path)))
    assert len(refused) > 40 and called == []


def test_a_class_that_is_not_ours_is_refused():
    with pytest.raises(ConfigError, match="must be a subclass of TextLearner"):
        tiny_config("model", learner_class=TorchLearner).validate()


def test_what_only_watches_or_saves_gets_a_warning_and_still_trains(tiny_model):
    class Watches(LogsEpisodes):
        def on_episode_step(self, **_):
            pass

    class Saves(TextLearner):
        def get_state(self, *args, **kwargs):
            return super().get_state(*args, **kwargs)

    settings = {"callbacks": Watches, "learner_class": Saves, "callbacks_on_episode_start": print}
    with pytest.warns(UserWarning) as caught, running(tiny_model, **settings) as algorithm:
        assert algorithm.train()["env_runners/episodes"] == 32
    named = {str(w.message).split()[0] for w in caught if " called " in str(w.message)}
    assert named == {"Watches.on_episode_step", "callbacks.on_episode_start", "Saves.get_state"}


def test_from_checkpoint_brings_back_a_subclass_of_the_algorithm(tiny_model, tmp_path):
    class Counts(GRPO):
        def training_step(self):
            super().training_step()
            self.metrics.log_value("mine", 7, window=1)

    first = Counts(config=tiny_config(tiny_model))
    second = Algorithm.from_checkpoint(first.save_to_path(tmp_path))
    assert second.train()["mine"] == 7
    first.stop()
    second.stop()


def test_an_optimiser_over_fewer_weights_resumes_with_their_moments(tiny_model, tmp_path):
    class WithoutEmbeddings(TextLearner):
        def configure_optimizers_for_module(self, module_id, config=None):
            params = self.get_parameters(self.module[module_id])[1:]
            adamw = torch.optim.AdamW(params)
            self.register_optimizer(module_id=module_id, optimizer=adamw, params=params)

    with running(tiny_model, **PLAIN) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        saved = tensors_of(algorithm, "optimizer")
    with running(tiny_model, learner_class=WithoutEmbeddings, **PLAIN) as algorithm:
        algorithm.restore_from_path(tmp_path)
        expected = {name: tensor for name, tensor in saved.items() if "embed_tokens" not in name}
        torch.testing.assert_close(tensors_of(algorithm, "optimizer"), expected)
        assert algorithm.train()["actor/grad_norm"] > 0


@pytest.mark.slow
def test_a_kernel_that_gives_way_in_an_actor_becomes_a_note(tiny_model):
    def fail_a_self_check(kernel):
        return lambda _: passes_self_check(kernel, lambda: [(torch.zeros(1), torch.ones(1))])

    with running(tiny_model, num_env_runners=1, num_learners=1) as algorithm:
        algorithm.learner_group.foreach_learner(fail_a_self_check("Softmax"))
        runners = algorithm.env_runner_group
        runners.foreach_env_runner(fail_a_self_check("Decoding"), local_env_runner=False)
        first, second = (result["notes"] for result in train(algorithm, 2))
    assert "Softmax is not used" in first and "Decoding is not used" in first
    assert "is not used" not in second
