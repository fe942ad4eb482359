"""Supervised fine-tuning: the learner of the other algorithms, on replies that are given."""

import itertools
from collections import Counter
from typing import Any

from rllib_llm.algorithms import results
from rllib_llm.algorithms.base import BaseAlgorithm
from rllib_llm.algorithms.config import INHERITED, TextAlgorithmConfig
from rllib_llm.algorithms.learners import UpdateResult
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.config.supervised import SUPERVISED_DEFAULTS, UNUSED_KEYS, refusal_of
from rllib_llm.task.supervised import SupervisedTask
from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.metrics import Metrics, episodes_of, key_part, ratio, spread, total_tokens
from rllib_llm.trajectory import Group

# Only so many held-out rows are in memory at a time.
ROWS_SCORED_AT_ONCE = 1024
_RUNNER_KEYS = [key for key in INHERITED if "env_runner" in key and "callbacks" not in key]
# The update's other metrics compare the policy with a sampler, or concern exploration.
_METRICS_OF_THE_UPDATE = (
    *("actor/loss", "actor/grad_norm", "actor/lr", "actor/optimizer_steps"),
    *("actor/skipped_updates", "global_seqlen/", "perf/"),
)


class SFTConfig(TextAlgorithmConfig):
    """The mean cross-entropy of the assistant's tokens, at a rate of 2e-5 and 32 rows a step."""

    is_supervised = True

    def __init__(self, algo_class: type | None = None):
        super().__init__(algo_class or SFT)
        self.__dict__.update(SUPERVISED_DEFAULTS)

    def _resolve(self) -> ResolvedConfig:
        for key in (*UNUSED_KEYS, *_RUNNER_KEYS):
            if self._differs(key):
                raise refusal_of(key)
        return super()._resolve()


class SFT(BaseAlgorithm):
    """Trains on the assistant's turns of conversations. Nothing is sampled."""

    task: SupervisedTask
    _held_out_summary = "loss"

    @classmethod
    def get_default_config(cls) -> SFTConfig:
        return SFTConfig()

    def training_step(self) -> None:
        drawn = itertools.islice(self.prompts.draw(), self.resolved.global_train_batch_size)
        rows = self.task.demonstrations(drawn)
        self._stopwatch.lap("dataloading")
        report = self.learners.update(TrainBatch.to_imitate(rows), self.counters)
        self.prompts.observe(rows)
        self.record(rows, report)

    def record(self, rows: list[Group], report: UpdateResult) -> None:
        """Counts the iteration and gathers its metrics."""
        self._stopwatch.lap("update_actor")
        for note in [*self.task.notes, *report.notes]:
            self.run_log.note(note)
        episodes, tokens = episodes_of(rows), total_tokens(rows)
        self._latest = {
            **self._count(rows, report),
            **{k: v for k, v in report.metrics.items() if k.startswith(_METRICS_OF_THE_UPDATE)},
            **spread("prompt_length", [episode.prompt_length for episode in episodes]),
            **spread("response_length", [episode.response_length for episode in episodes]),
            **results.update_speed_metrics(tokens, report, self._stopwatch.laps, self.resolved),
        }

    def get_module(self, *args: Any, **kwargs: Any) -> Any:
        """The learner's, if that is in this process. RLlib would ask a runner."""
        return self.learners.local.text_module if self.learners.local else None

    def _measure_held_out(self) -> Metrics:
        """Means over tokens, so they do not depend on how the rows are batched."""
        losses: dict[str, float] = dict.fromkeys(self.task.held_out_sources, 0.0)
        tokens, num_rows, remaining = Counter[str](), 0, self.task.held_out()
        while rows := list(itertools.islice(remaining, ROWS_SCORED_AT_ONCE)):
            samples = TrainBatch.to_imitate(rows).samples
            with self._explaining_memory_errors("scoring"):
                self.learners.score(samples, ["old_logprobs"])
            sources = {group.group_id: group.row.source for group in rows}
            for sample in samples:
                logprobs, source = sample.per_token["old_logprobs"], sources[sample.group_id]
                losses[source] -= float(logprobs.sum(dtype=float))
                tokens[source] += len(logprobs)
            num_rows += len(rows)
        by_source = {f"source/{key_part(s)}/loss": ratio(losses[s], tokens[s]) for s in losses}
        measured = {"loss": ratio(sum(losses.values()), tokens.total()), "num_rows": num_rows}
        return measured | (by_source if len(by_source) > 1 else {})
