"""The extraction task in two turns, so that the answer lies in an earlier observation."""

from typing import Any

from extraction import answer_share

from rllib_llm.envs import TextEnv


class Recall(TextEnv):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        note, _, self.question = options["prompt"].partition(". ")
        self.answer, self.has_asked = options["answer"], False
        return f"{note}. Is that clear? Say yes or no.", {}

    def step(self, action: str) -> Any:
        if self.has_asked:
            return "", answer_share([action], [self.answer])[0], True, False, {}
        self.has_asked = True
        return self.question, 0.0, False, False, {}
