"""What every task has: its rows, their order, and the model's way of writing them."""

from abc import ABC, abstractmethod
from typing import Any

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.data.order import PromptOrder
from rllib_llm.data.pictures import PictureReader
from rllib_llm.data.prompts import load_prompts
from rllib_llm.errors import ConfigError
from rllib_llm.modeling.sequence_parallel import check_split
from rllib_llm.modeling.source import inspect_model
from rllib_llm.rollout.chat import ChatFormat
from rllib_llm.rollout.rules import Limits
from rllib_llm.task.picture_checks import prepare_pictures
from rllib_llm.trajectory import Row

DEFAULT_CONTEXT = 32_768


class BaseTask(ABC):
    """A subclass opens the model after its own quick checks, since that may need a download."""

    limits: Limits

    def __init__(self, config: ResolvedConfig, **reading: Any):
        """`reading` goes to `load_prompts`."""
        self._config = config
        datasets = {"train": config.dataset, "evaluation": config.eval_dataset}
        keys = {key: getattr(config, key) for key in ("prompt_key", "answer_key", "image_key")}
        self.prompts = {
            split: load_prompts(dataset, **keys, **reading)
            for split, dataset in datasets.items()
            if dataset is not None
        }
        self.notes = list(dict.fromkeys(n for rows in self.prompts.values() for n in rows.notes))
        """What a person should know before training starts."""
        self.order = None
        if "train" in self.prompts:
            self.order = PromptOrder(self.prompts["train"], config.seed, config.shuffle_dataset)

    @property
    def fingerprint(self) -> str | None:
        """A hash of the training rows, with which a resume notices that they have changed."""
        return self.prompts["train"].fingerprint if "train" in self.prompts else None

    @property
    def total_steps(self) -> int | None:
        """The optimiser steps that the run is planned to take, if anything says so."""
        return self._config.planned_steps(len(self.prompts["train"]) if self.order else None)

    @abstractmethod
    def training_row(self, position: int) -> Row | None:
        """None if the row drawn there is dropped."""

    @abstractmethod
    def longest(self, candidates: int) -> tuple[int, int] | None:
        """The most tokens in a shared prompt and in a sequence, if the rows decide that."""

    def _open_model(self) -> None:
        config = self._config
        self.source = inspect_model(config.model_spec.model_id, config.model_spec.lora_adapter)
        check_split(self.source.config, config.sequence_parallel_size, config.num_learners)
        self._chat_options: dict[str, Any] = {
            "system_prompt": config.system_prompt,
            "chat_template": config.chat_template,
            "chat_template_kwargs": config.chat_template_kwargs,
            "stop_strings": config.stop_strings or (),
            "image_processor_kwargs": config.image_processor_kwargs,
            "response_template": config.response_template,
            "prompt_format": config.prompt_format,
        }
        self.chat = ChatFormat(self.source, **self._chat_options)

    def _prepare_pictures(self) -> None:
        config = self._config
        self._picture_reader = PictureReader(config.max_image_pixels, config.fetch_image_urls)
        for prompts in self.prompts.values():
            self.notes += prepare_pictures(prompts, self.source, self._picture_reader, config)

    def _episode_limit(self) -> int:
        context = self.source.context_length
        limit = self._config.max_episode_tokens or context or DEFAULT_CONTEXT
        if context and limit > context:
            raise ConfigError(
                f"max_episode_tokens is {limit}, above the model's context ({context}). Lower it."
            )
        return limit
