"""Makes the kind of task that a config asks for."""

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.task.supervised import SupervisedTask
from rllib_llm.task.task import Task


def task_of(config: ResolvedConfig) -> Task | SupervisedTask:
    return SupervisedTask(config) if config.is_supervised else Task(config)
