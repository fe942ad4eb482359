"""Token loads of simulated learners, on the response lengths of public verl runs."""

import time

import numpy as np

from rllib_llm.training.balancing import balance, load_of
from rllib_llm.training.samples import Sample
from rllib_llm.trajectory import TokenSequence

PROMPTS, GENERATIONS, PROMPT_TOKENS = 512, 16, 170
# The shortest, mean and longest response of three runs.
SPREADS = [(203, 3540, 20_480), (152, 1650, 16_613), (176, 1460, 28_672)]


def simulated(shortest, mean, longest):
    """Log-normal, with most of the variance between prompts: a hard one makes all replies long."""
    rng = np.random.default_rng(0)
    logs = rng.normal(0, 0.7, (PROMPTS, 1)) + rng.normal(0, 0.4, (PROMPTS, GENERATIONS))
    lengths = np.clip(np.exp(logs) * mean / np.exp(logs).mean(), shortest, longest).astype(int)
    ids = np.zeros(PROMPT_TOKENS + longest, np.int64)
    return [
        Sample(TokenSequence(ids[: PROMPT_TOKENS + length], ids[:0], ids[:0]), group)
        for group, row in enumerate(lengths)
        for length in row
    ]


def spread_of(loads):
    return 1 - min(loads) / max(loads)


def least_possible(shards):
    """The busiest learner has at least the mean load, and at least the longest sequence."""
    longest = max(sample.length for shard in shards for sample in shard)
    return max(longest, sum(map(load_of, shards)) / len(shards))


if __name__ == "__main__":
    print(
        "mean reply  steps  learners  in order  balanced  over the least  learners per group  time"
    )
    for spread in SPREADS:
        samples = simulated(*spread)
        for steps, learners in [(1, 8), (1, 32), (1, 128), (16, 8), (16, 32), (16, 128)]:
            start = time.perf_counter()
            batches = [balance(list(part), learners) for part in np.split(np.array(samples), steps)]
            seconds = time.perf_counter() - start
            before = [load_of(part) for part in np.array_split(np.array(samples), learners)]
            worst = max(spread_of(list(map(load_of, batch))) for batch in batches)
            excess = max(max(map(load_of, b)) / least_possible(b) for b in batches)
            homes = sum(len({s.group_id for s in shard}) for b in batches for shard in b) / PROMPTS
            print(
                f"{spread[1]:10}  {steps:5}  {learners:8}  {spread_of(before):8.0%}  "
                f"{worst:8.2%}  {excess - 1:14.2%}  {homes:18.2f}  {seconds:7.2f}"
            )
