"""A curriculum of your own: sums of longer numbers are let in once the shorter ones are solved."""

import random

from ray import tune

import rllib_llm
from rllib_llm import GRPO, CuratedReporter, GRPOConfig


def sums():
    rng = random.Random(0)
    for digits in (1, 2, 3) * 100:
        a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
        yield {"prompt": f"What is {a} + {b}?", "answer": str(a + b), "level": digits}


class Ladder:
    def __init__(self, rows, pass_mark=0.7):
        self.levels = [row.columns["level"] for row in rows]
        self.pass_mark = pass_mark
        self.level = min(self.levels)

    def choose(self, proposed, allowed, pending, rng):
        if self.levels[proposed] <= self.level and proposed not in pending:
            return proposed
        free = [i for i in allowed if self.levels[i] <= self.level and i not in pending]
        return rng.choice(free) if free else proposed

    def observe(self, groups):
        hardest = [group for group in groups if self.levels[group.row.index] == self.level]
        scores = [episode.task_score or 0 for group in hardest for episode in group.episodes]
        if scores and sum(scores) / len(scores) >= self.pass_mark:
            self.level += 1

    def get_state(self):
        return {"level": self.level}

    def set_state(self, state):
        self.level = state["level"]


config = (
    GRPOConfig()
    .policy("HuggingFaceTB/SmolLM2-135M-Instruct")
    .task(dataset=list(sums()), reward="math_answer")
    .task(curriculum=Ladder, curriculum_config={"pass_mark": 0.6})
    .generation(max_response_tokens=24)
    .training(lr=2e-5, num_unique_prompts_per_iter=4)
)

if __name__ == "__main__":
    rllib_llm.init()
    stop = {"training_iteration": 10}
    tune.run(GRPO, config=config, stop=stop, callbacks=[CuratedReporter()], verbose=0)
