"""Rows and a grader as verl has them. The path of a verl Parquet file works in place of ROWS."""

from ray import tune

import rllib_llm
from rllib_llm import GRPO, CuratedReporter, GRPOConfig

ROWS = [
    {
        "data_source": "doubling",
        "prompt": [{"role": "user", "content": f"What is twice {number}?"}],
        "reward_model": {"style": "rule", "ground_truth": str(2 * number)},
        "extra_info": {"index": number},
    }
    for number in range(50)
]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    is_right = solution_str.rstrip(". \n").split()[-1:] == [ground_truth]
    return {"score": float(is_right), "characters": len(solution_str)}


config = (
    GRPOConfig()
    .policy("HuggingFaceTB/SmolLM2-135M-Instruct")
    .task(dataset=ROWS, reward=compute_score)
    .generation(max_response_tokens=24)
    .training(lr=1e-5, num_unique_prompts_per_iter=4)
)

if __name__ == "__main__":
    rllib_llm.init()
    stop = {"training_iteration": 10}
    tune.run(GRPO, config=config, stop=stop, callbacks=[CuratedReporter()], verbose=0)
