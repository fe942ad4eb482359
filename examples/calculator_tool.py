"""A tool is a plain function. The model's chat template must be one that shows tools."""

import operator
from typing import Literal

from ray import tune

import rllib_llm
from rllib_llm import GRPO, CuratedReporter, GRPOConfig

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
ROWS = [{"prompt": f"What is {a} * {a + 317}?", "answer": a * (a + 317)} for a in range(100, 600)]


def calculate(left: float, operation: Literal["+", "-", "*", "/"], right: float) -> float:
    """Does one step of arithmetic."""
    return OPERATIONS[operation](left, right)


config = (
    GRPOConfig()
    .policy("Qwen/Qwen2.5-0.5B-Instruct")
    .task(dataset=ROWS, tools=[calculate], reward="math_answer", max_turns=3)
    .generation(max_response_tokens=96)
    .training(num_unique_prompts_per_iter=4)
)

if __name__ == "__main__":
    rllib_llm.init()
    stop = {"training_iteration": 10}
    tune.run(GRPO, config=config, stop=stop, callbacks=[CuratedReporter()], verbose=0)
