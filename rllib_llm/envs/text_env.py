"""The base class of text environments."""

from typing import Any, SupportsFloat

import gymnasium

from rllib_llm.envs.spaces import MessageSpace, TextSpace, as_messages

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class TextEnv(gymnasium.Env[Any, str]):
    """A conversation. An action is the model's reply, and an observation is what it reads next.

    An observation is a string, a chat message or a list of messages, and holds only what is new.
    Override `reset` and `step` as in any gymnasium env. In training, `options` holds the dataset's
    `row` (a dict of its columns), `prompt` and `answer`.
    """

    observation_space: gymnasium.Space[Any] = MessageSpace()
    action_space: gymnasium.Space[Any] = TextSpace()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Seeds `self.np_random`, and opens with the row's prompt if there is one."""
        super().reset(seed=seed)
        prompt = (options or {}).get("prompt")
        return ([] if prompt is None else as_messages(prompt)), {}

    def step(self, action: str) -> StepResult:
        """Ends the episode without a reward."""
        return [], 0.0, True, False, {}
