"""The RLlib Algorithm that GRPO, DAPO and TextPPO are presets of. Start at `training_step`."""

from collections.abc import Sequence
from typing import Any

from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS

from rllib_llm.algorithms import results
from rllib_llm.algorithms.base import BaseAlgorithm
from rllib_llm.algorithms.learners import UpdateResult, WeightPublisher
from rllib_llm.algorithms.out_of_memory import Phase
from rllib_llm.algorithms.runners import Runners
from rllib_llm.algorithms.sample_request import Requester, SampleRequest
from rllib_llm.algorithms.streaming import StreamingCollector
from rllib_llm.errors import EnvError, RewardError
from rllib_llm.rollout.collector import CollectedGroups, RolloutCollector
from rllib_llm.rollout.sampler_check import check_sampler
from rllib_llm.task.task import Task
from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.metrics import Metrics, episodes_of, total_turns
from rllib_llm.trajectory import Group


class TextAlgorithm(BaseAlgorithm):
    """Trains a language model: plays groups of episodes, and updates on their advantages."""

    task: Task
    rollouts: RolloutCollector | StreamingCollector
    runners: Runners
    weights: WeightPublisher
    _held_out_summary = "score/mean"

    # One iteration.

    def training_step(self) -> None:
        prompts = self.prompts.draw()
        groups = self.rollouts.collect(prompts)
        batch = self.estimate_advantages(groups)
        report = self.learners.update(batch, self.counters)
        self.weights.publish(version=self.counters.iterations + 1)
        self.prompts.observe(groups.sampled)
        self.record(groups, batch, report)

    def estimate_advantages(self, groups: CollectedGroups) -> TrainBatch:
        self._stopwatch.lap("dataloading")
        config, played = self.resolved, groups.sampled
        # Where dynamic sampling kept nothing, the batch still feeds the metrics.
        batch = TrainBatch(groups.kept or played, bool(groups.kept), total_turns(played))
        self.learners.annotate(batch)
        batch.compute_advantages(
            config.estimator,
            gamma=config.gamma,
            lambda_=config.lambda_,
            kl_coeff=config.kl_coeff if config.kl_in_reward else 0.0,
            kl_estimator=config.kl_estimator,
        )
        self.run_log.prepare_training(self.counters.iterations + 1, played, batch.mean_advantages())
        self._stopwatch.lap("adv")
        return batch

    def record(self, groups: CollectedGroups, batch: TrainBatch, report: UpdateResult) -> None:
        """Counts the iteration, writes its rollouts and gathers its metrics."""
        self._stopwatch.lap("update_actor")
        check_sampler(self.resolved, groups.sampled, report.metrics, self.counters.iterations)
        counters, played = self.counters, groups.sampled
        progress = self._count(played, report)
        self.run_log.record_training(counters.iterations, played, batch.mean_advantages())
        for note in [*groups.notes, *report.notes]:
            self.run_log.note(note)
        self.metrics.aggregate(groups.logged, key=ENV_RUNNER_RESULTS)
        self._latest = {
            **results.batch_metrics(groups, batch, self.task, counters.iterations - 1),
            **results.speed_metrics(groups, report, self._stopwatch.laps, self.resolved),
            **report.metrics,
            **progress,
            **self.prompts.metrics,
            "rollout/runners_replaced": self.runners.num_replaced,
        }

    def _measure_held_out(self) -> Metrics:
        with self._explaining_memory_errors("sampling"):
            groups = self.rollouts.evaluate(self.task.held_out_prompts())
        self.run_log.note_failures(groups.sampled)
        self.run_log.record_evaluation(self.counters.iterations, groups.sampled)
        return self.task.held_out_metrics(groups.sampled) | results.logged_numbers(groups)

    def _stop_if_mostly_failed(self, groups: Sequence[Group]) -> None:
        env, grader = self.run_log.note_failures(groups)
        failed, total = len(env) + len(grader), len(episodes_of(groups))
        if failed <= self.resolved.max_failure_ratio * total:
            return
        self.rollouts.discard_ahead()
        kind, errors = (EnvError, env) if len(env) > len(grader) else (RewardError, grader)
        has_trained = self.counters.iterations > 0
        saved = f" The run so far is saved in {self._save_beside_results()}." if has_trained else ""
        raise kind(
            f"{failed} of {total} episodes failed, which is above max_failure_ratio, so training "
            f"stops.{saved} The first failure was on {errors[0]}"
        )

    def _phase(self) -> Phase:
        laps = self._stopwatch.laps
        return "updating" if "adv" in laps else "scoring" if laps else "sampling"

    # The runners.

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        """`Runners` restores them within an iteration. RLlib fires the callback for these ids."""
        return self.runners.take_restored_ids()

    def _start_sampling(self) -> list[str]:
        self.runners = Runners(
            self.env_runner_group, self.config, self.task.spec, self.run_log.progress, self.learners
        )
        if self._keeps_actors:
            self.runners.start_over()
        elif self.runners.local:
            self.runners.local.make_module(self.learners.local and self.learners.local.text_module)
        is_shared = bool(self.learners.local and self.runners.local)
        self.weights = WeightPublisher(self.learners, self.resolved, is_shared)
        # vLLM starts from the base model, without the adapter.
        lacks_adapter = self.resolved.engine == "vllm" and self.resolved.model_spec.lora_adapter
        if self._keeps_actors or lacks_adapter:
            self.weights.publish(version=0)
        self.rollouts = self._new_collector()
        return list(self.runners.notes())

    def _new_collector(self) -> RolloutCollector | StreamingCollector:
        config, runners, check = self.resolved, self.runners, self._stop_if_mostly_failed

        def newest() -> Requester:
            weights, state = self.weights.current, self.task.trainer_state(self.counters)
            return lambda split, prompts: SampleRequest.of(
                config, self.task.spec, split, prompts, weights, state
            )

        if config.streaming:
            return StreamingCollector(config, runners, newest, check)
        return RolloutCollector(config, lambda: runners.player(newest()), check)

    def _publish_weights(self) -> None:
        self.weights.publish(version=self.counters.iterations)

    def _discard_ahead(self) -> None:
        self.rollouts.discard_ahead()

    def _stop_sampling(self) -> None:
        self.runners.close()
        self.rollouts.close()

    def _forget_actors(self) -> None:
        del self.runners, self.weights, self.rollouts
        super()._forget_actors()
