"""Binds a run's datasets, rewards and env together, and checks them without the weights."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.envs.factory import makes_tool_env
from rllib_llm.envs.session import EnvSession, Opening
from rllib_llm.errors import ConfigError, DataError, ModelError, UserError, excerpt
from rllib_llm.modeling.sequence_parallel import check_split
from rllib_llm.modeling.source import inspect_model
from rllib_llm.rewards.trainer_state import TrainerState
from rllib_llm.rollout.prompt_lengths import PromptLengths
from rllib_llm.rollout.rollouts import GroupRequest
from rllib_llm.rollout.rules import Limits
from rllib_llm.seeds import derive_seed
from rllib_llm.task.base import BaseTask
from rllib_llm.task.part_rewards import rewards_of
from rllib_llm.task.players import players_of
from rllib_llm.task.spec import TaskSpec
from rllib_llm.training.evaluation import evaluation_metrics
from rllib_llm.training.metrics import Metrics
from rllib_llm.trajectory import Group, Row


class Task(BaseTask):
    """What the model is to learn: the prompts, the env that plays them and the rewards."""

    def __init__(self, config: ResolvedConfig):
        super().__init__(config, prompt_required=config.env is None and config.agent is None)
        self.players = players_of(config, self.prompts)
        reward_sets, reward_set_of_part = rewards_of(config, self.prompts, self.players)
        is_one_turn = all(player.is_one_turn for player in self.players.values())
        self._open_model()
        if config.teacher_model_id:
            self._check_teacher(config.teacher_model_id)
        self._prepare_pictures()
        self.limits = self._limits(is_one_turn)
        if any(makes_tool_env(player.make_env) for player in self.players.values()):
            self.chat.replies.check_tools()
        self.spec = TaskSpec(
            config.model_spec.model_id,
            self._chat_options,
            self.players,
            self.limits,
            reward_sets,
            reward_set_of_part,
            adapter=config.model_spec.lora_adapter,
            grader_options={
                "timeout_s": config.reward_timeout_s,
                "on_error": config.on_reward_error,
                "num_workers": config.num_reward_workers,
                "max_concurrent_groups": config.max_concurrent_reward_groups,
            },
            env_timeout_s=config.env_timeout_s,
            overlong_buffer_tokens=config.overlong_buffer_tokens,
            column_names={
                split: dict(enumerate(part.column_names for part in prompts.parts))
                for split, prompts in self.prompts.items()
            },
            may_have_pictures=not is_one_turn
            or any(prompts.picture_pixels() for prompts in self.prompts.values()),
            episode_options={
                "needs_score": not config.teacher_model_id,
                "on_error": config.on_reward_error,
                "max_observation_chars": config.max_observation_chars,
                "max_concurrent_episodes": config.max_concurrent_episodes,
                "picture_reader": self._picture_reader,
                "strip_special_tokens": config.strip_special_tokens,
            },
        )
        self.lengths: dict[str, PromptLengths] = {}
        for split in self.prompts:
            self._check_lengths(split)

    def trainer_state(self, counters: Any = None) -> TrainerState:
        """For reward functions, from the run's `Counters`, or else at its start."""
        config, max_steps = self._config, self.total_steps or 0
        per_iteration = config.num_batches_per_update * config.num_epochs
        epochs_at = self.order.epochs_at if self.order else lambda position: 0.0
        planned_draws = max_steps * config.num_unique_prompts_per_iter // per_iteration
        state = TrainerState(
            max_steps=max_steps,
            num_train_epochs=math.ceil(epochs_at(planned_draws)),
            train_batch_size=config.global_train_batch_size,
            logging_steps=per_iteration,
            eval_steps=(config.evaluation_interval or 0) * per_iteration,
        )
        if counters:
            state.global_step, state.iteration = counters.optimizer_steps, counters.iterations
            state.epoch, state.num_input_tokens_seen = epochs_at(counters.position), counters.tokens
        return state

    def held_out_metrics(self, groups: Sequence[Group]) -> Metrics:
        rows = self.prompts.get("evaluation")
        sources, files = (rows.source_names, rows.listed_files) if rows else ([], {})
        rewards = self.spec.reward_names("evaluation")
        return evaluation_metrics(groups, self._config.eval_pass_threshold, sources, rewards, files)

    def training_row(self, position: int) -> Row | None:
        """None if the row drawn there is too long."""
        if self.order is None:
            return _seed_row(position)
        row = self.prompts["train"][self.order.index_at(position)]
        return row if self.fits("train", row) else None

    def longest(self, candidates: int) -> tuple[int, int] | None:
        if self.limits.max_turns > 1 or "train" not in self.lengths:
            return None
        prompt = min(self.lengths["train"].longest(candidates), self.limits.max_prompt_tokens)
        return prompt, prompt + self.limits.max_response_tokens

    def held_out_prompts(self) -> list[GroupRequest]:
        config = self._config
        if not config.can_evaluate:
            raise ConfigError(
                "There is nothing to evaluate on. Set eval_dataset, or for an env without "
                "datasets, eval_num_prompts."
            )
        rows = self.prompts.get("evaluation") or map(_seed_row, itertools.count())
        fitting = (row for row in rows if self.fits("evaluation", row))
        size, seed = config.eval_generations_per_prompt, config.seed
        return [
            GroupRequest(row.index, row, size, derive_seed(seed, "evaluation", row.index))
            for row in itertools.islice(fitting, config.eval_num_prompts)
        ]

    def try_env(self, split: str, row: Row, reply: str | None = None) -> Opening:
        """Starts an episode, and takes one step if there is a reply."""
        session = EnvSession(
            self.players[split, row.part].make_env,
            row,
            0,
            max_observation_chars=1,
            picture_reader=self._picture_reader,
        )
        try:
            opening = session.reset()
            if reply is not None:
                session.step(reply)
            return opening
        except UserError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The env or its tools raised {excerpt(repr(error))} on {row.location}."
            ) from error
        finally:
            session.close()

    def fits(self, split: str, row: Row) -> bool:
        if split not in self.lengths or self.lengths[split].fits(row):
            return True
        if self._config.on_long_prompt == "error":
            raise DataError(f"{_too_long(self.lengths[split], row)}. Raise max_prompt_tokens.")
        return False

    def _limits(self, one_turn: bool) -> Limits:
        config, episode = self._config, self._episode_limit()
        prompt = config.max_prompt_tokens or max(episode - config.max_response_tokens, episode // 2)
        return Limits(
            min(prompt, episode - 1),
            config.max_response_tokens,
            episode,
            1 if one_turn else config.max_turns,
        )

    def _check_teacher(self, teacher: str) -> None:
        source, config = inspect_model(teacher), self._config
        check_split(source.config, config.sequence_parallel_size, config.num_learners)
        if source.tokenizer.get_vocab() != self.source.tokenizer.get_vocab():
            raise ModelError(
                f"The teacher {teacher!r} has another vocabulary than the policy, so it cannot "
                "score the policy's tokens. Choose a teacher from the same family."
            )

    def _tool_schemas(self, split: str, row: Row) -> list[dict[str, Any]] | None:
        if not self.players[split, row.part].has_tools:
            return None
        opening = self.try_env(split, row)
        if self.chat.render(opening.messages, opening.tools) == self.chat.render(opening.messages):
            self.notes.append(
                "This model's chat template does not show tools to it. Describe them in "
                "system_prompt, or set chat_template."
            )
        return opening.tools

    def _check_lengths(self, split: str) -> None:
        prompts = self.prompts[split]
        tools = {
            number: self._tool_schemas(split, prompts[part.start])
            for number, part in enumerate(prompts.parts)
            if self.players[split, number].shows_the_rows_prompt
        }
        if not tools:
            return
        lengths = PromptLengths(prompts, self.chat, tools, self.spec.limits.max_prompt_tokens)
        self.lengths[split] = lengths
        for row in filter(lengths.covers, prompts.one_of_each_form()):
            lengths.length_of(row)  # A template that rejects this form of prompt says so now.
        self.notes += lengths.notes_on_format()
        found, unchecked = lengths.find_too_long()
        if found:
            count = f"{'At least ' if unchecked else ''}{len(found):,} of {len(prompts):,} prompts"
            example = _too_long(lengths, found[0])
            if self._config.on_long_prompt == "error" or len(found) == len(prompts):
                raise DataError(f"{count} are too long: {example}. Raise max_prompt_tokens.")
            self.notes.append(f"{count} are too long and are dropped: {example}.")


def _too_long(lengths: PromptLengths, row: Row) -> str:
    return (
        f"{row.location} has {lengths.length_of(row):,} tokens, and the limit is {lengths.limit:,}"
    )


def _seed_row(number: int) -> Row:
    return Row(number, source="env", location=f"episode {number}", prompt=None)
