"""Replies in tables of Weights & Biases."""

from typing import Any

from ray.air.integrations.wandb import WandbLoggerCallback
from ray.tune.experiment import Trial

from rllib_llm.reporting.trackers.replies import Reply, replies_due


class WandbLogger(WandbLoggerCallback):
    """Tune's W&B logger, with the same arguments, which now and then adds a few replies.

    `excludes=["replies"]` keeps them from being uploaded.
    """

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        import wandb  # The package is optional, and Tune's class says so if it is missing.

        tables = {
            key: wandb.Table(columns=list(Reply._fields), data=list(map(list, replies)))
            for key, replies in replies_due(trial, result).items()
        }
        super().log_trial_result(iteration, trial, result | tables)
