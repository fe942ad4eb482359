"""A game of several turns. It makes its own problems and rewards, so it needs no dataset."""

import re

from ray import tune

import rllib_llm
from rllib_llm import GRPO, CuratedReporter, GRPOConfig
from rllib_llm.envs import TextEnv


class GuessTheDigit(TextEnv):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.digit = self.np_random.integers(10)
        return "Guess my digit, from 0 to 9. Reply with one digit.", {}

    def step(self, action):
        if not (guess := re.search("[0-9]", action)):
            return "Reply with one digit.", -0.1, False, False, {}
        if int(guess[0]) == self.digit:
            return "", 1.0, True, False, {}
        return "Higher." if int(guess[0]) < self.digit else "Lower.", 0.0, False, False, {}


config = (
    GRPOConfig()
    .policy("HuggingFaceTB/SmolLM2-135M-Instruct")
    .task(env=GuessTheDigit, max_turns=4)
    .generation(max_response_tokens=16)
    .training(lr=2e-5, num_unique_prompts_per_iter=4)
    .evaluation(eval_num_prompts=32)
)

if __name__ == "__main__":
    rllib_llm.init()
    stop = {"training_iteration": 10}
    tune.run(GRPO, config=config, stop=stop, callbacks=[CuratedReporter()], verbose=0)
