"""What `curriculum: difficulty` draws and costs, with made-up scores in place of a model.

python benchmarks/curriculum_simulation.py

Every fifth row gives a useful group 85% of the time, and the others always tie.
"""

import json
import statistics
import time

import numpy as np
import pyarrow as pa

from rllib_llm import GRPOConfig
from rllib_llm.rollout.collector import CollectedGroups, RolloutCollector
from rllib_llm.seeds import derive_seed
from rllib_llm.task.prompt_source import PromptSource
from rllib_llm.task.task import Task
from rllib_llm.trajectory import Episode, Grade, Group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OVERLAP = {"num_env_runners": 1, "max_staleness": 1}
CASES = [
    (200, {}),
    (2000, {}),
    (2000, {"curriculum_config": {"min_chance": 0.5}}),
    (2000, OVERLAP),
    (2000, {"dynamic_sampling": True}),
    (2000, {"dynamic_sampling": True, **OVERLAP}),
    (2000, {"dynamic_sampling": True, "max_sampling_rounds": 3, **OVERLAP}),
    (10**6, {}),
    (10**6, {"num_unique_prompts_per_iter": 512}),
]
ITERATIONS, EARLY = 100, 12


def score(completions, **_):
    return [0.0] * len(completions)


def play(split, prompts) -> CollectedGroups:
    groups = CollectedGroups()
    for prompt in prompts:
        is_useful = prompt.row.index % 5 == 0 and derive_seed(prompt.seed) % 100 < 85
        episodes = [Episode(0, sequences=[None], grade=Grade(s)) for s in (0.0, float(is_useful))]
        groups.sampled.append(Group(prompt.group_id, prompt.row, episodes))
    return groups


def simulate(task: Task, config) -> dict[str, float]:
    source, batches = PromptSource(task, config), []
    collector = RolloutCollector(config, lambda: play, lambda groups: None)
    start = time.process_time()
    for _ in range(ITERATIONS):
        groups = collector.collect(source.draw()).sampled
        source.observe(groups)
        batches.append([None if group.is_tied else group.row.index for group in groups])
    seconds = time.process_time() - start
    collector.discard_ahead()
    collector.close()
    early, everything = (
        [i for batch in some for i in batch] for some in (batches[:EARLY], batches)
    )
    useful = [index for index in everything if index is not None]
    return {
        "useful_early": 1 - early.count(None) / len(early),
        "useful": len(useful) / len(everything),
        "groups_per_useful_row": len(useful) / len(set(useful)),
        "ms_per_draw": 1000 * seconds / len(everything),
        "state_kb": len(json.dumps(source.get_state(), indent=1)) / 1000,
    }


if __name__ == "__main__":
    for size, settings in CASES:
        numbers = np.arange(size)
        # Two sources that say nothing, since with only one the curriculum reads no row.
        rows = pa.table({"prompt": numbers.astype(str), "data_source": (numbers % 2).astype(str)})
        usual = {"curriculum": "difficulty", "num_unique_prompts_per_iter": 8, "reward": score}
        config = GRPOConfig().policy(MODEL).update_from_dict(usual | settings | {"dataset": rows})
        task, is_large = Task(config.resolved), "num_unique_prompts_per_iter" in settings
        runs = [
            simulate(task, config.resolved.changed(seed=s)) for s in range(1 if is_large else 5)
        ]
        medians = {key: round(statistics.median(run[key] for run in runs), 2) for key in runs[0]}
        print(size, settings, medians, flush=True)
