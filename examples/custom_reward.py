"""A reward of your own: teaches a model to answer in as few words as it can."""

from ray import tune

import rllib_llm
from rllib_llm import GRPO, CuratedReporter, GRPOConfig

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima"}
ROWS = [{"prompt": f"What is the capital of {c}?", "answer": city} for c, city in CAPITALS.items()]


def right_and_brief(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [(city in text) / max(len(text.split()), 1) for text, city in pairs]


config = (
    GRPOConfig()
    .policy("HuggingFaceTB/SmolLM2-135M-Instruct")
    .task(dataset=ROWS, reward=right_and_brief)
    .generation(max_response_tokens=16)
    .training(lr=2e-5, num_unique_prompts_per_iter=4)
)

if __name__ == "__main__":
    rllib_llm.init()
    stop = {"training_iteration": 10}
    tune.run(GRPO, config=config, stop=stop, callbacks=[CuratedReporter()], verbose=0)
