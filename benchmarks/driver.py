"""The driver's own work on an iteration of 30M tokens, beside that of the former code.

python benchmarks/driver.py [CASE ...]

Each figure is from a fresh process on one thread. Memory is the peak above the batch itself.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rllib_llm.reporting.run_log import RunLog
from rllib_llm.training import metrics
from rllib_llm.training.advantages import ESTIMATORS, AdvantageInputs
from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.objective import Objective
from rllib_llm.training.plan import plan_update
from rllib_llm.trajectory import Episode, Grade, Group, Row, TokenSequence

TOKENS, GENERATIONS, PROMPT, MEAN_REPLY, LONGEST_REPLY = 30_000_000, 16, 160, 3540, 28_672
LEARNERS = 128
# Stands in for the update, which takes ten minutes on 128 GPUs at this size.
UPDATE_S = 10
KL = {"kl_coeff": 0.01}
ADVANTAGES: dict[str, tuple[str, list[str], dict[str, float]]] = {
    **{name: (name, [], {}) for name in ("grpo", "dr_grpo", "rloo", "own")},
    "reinforce_plus_plus": ("reinforce_plus_plus", ["reference_logprobs"], KL | {"gamma": 0.99}),
    "gae": ("gae", ["old_logprobs", "values"], {"lambda_": 0.95}),
    "gae_kl": ("gae", ["old_logprobs", "values", "reference_logprobs"], KL | {"lambda_": 0.95}),
    "distillation": ("distillation", ["teacher_logprobs"], {}),
}


def best_in_group(batch: AdvantageInputs) -> torch.Tensor:
    return (batch.rewards == batch.over_group(batch.rewards, "amax")).double()


def make_groups() -> list[Group]:
    rng, groups, total = np.random.default_rng(0), list[Group](), 0
    letters = rng.choice(list(b"etaoin shrdlu"), 2**24).astype(np.uint8).tobytes().decode()
    while total < TOKENS:
        prompt, episodes = rng.integers(0, 150_000, PROMPT), []
        lengths = rng.lognormal(np.log(MEAN_REPLY) - 0.32, 0.8, GENERATIONS).clip(1, LONGEST_REPLY)
        for index, length in enumerate(lengths.astype(int).tolist()):
            ids = np.r_[prompt, (150_000 ** rng.random(length)).astype(np.int64)]
            logprobs = -rng.standard_exponential(length, np.float32)
            text = letters[(start := rng.integers(2**23)) : start + 3 * length]
            episode = Episode(index, turn_lengths=[length], turn_rewards=[0.0])
            episode.sequences = [TokenSequence(ids, np.arange(len(ids)) >= PROMPT, logprobs)]
            episode.messages = [{"role": "assistant", "content": text}]
            episode.grade = Grade(float(rng.integers(2)))
            episodes.append(episode)
            total += len(ids)
        groups.append(Group(len(groups), Row(len(groups), "made up", "", ""), episodes))
    return groups


def measured(work: Callable[[], object]) -> dict[str, float]:
    def gigabytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024 / 1e9

    before, cpu, wall = gigabytes("VmRSS:"), time.process_time(), time.perf_counter()
    work()
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    return {"cpu_s": cpu, "wall_s": wall, "gb": gigabytes("VmHWM:") - before}


def measure(case: str) -> dict[str, float]:
    torch.set_num_threads(1)
    batch = TrainBatch(groups := make_groups())
    name, known, options = ADVANTAGES.get(case, ADVANTAGES["grpo"])
    for number, key in enumerate(known):
        for sample in batch.samples:
            sample.per_token[key] = sample.sequence.logprobs * (0.9 + 0.07 * number)
    estimator = ESTIMATORS.get(name, best_in_group)
    if case in ADVANTAGES:
        figures = measured(lambda: batch.compute_advantages(estimator, **options))
        sums = (np.abs(s.per_token["advantages"]).sum(dtype=float) for s in batch.samples)
        return figures | {"sum_of_magnitudes": sum(sums)}
    for sample in batch.samples:  # Computing them would set the peak of memory.
        sample.per_token = dict.fromkeys(("advantages", "returns"), sample.sequence.logprobs)
    return measured(lambda: the_rest(groups, batch)) if case == "rest" else the_file(groups, batch)


def the_rest(groups: list[Group], batch: TrainBatch) -> None:
    steps = batch.optimizer_steps(16, "token_mean", LONGEST_REPLY)
    metrics.balance_metrics(plan_update(batch.samples, steps, Objective(), LEARNERS))
    metrics.advantage_metrics(batch)
    metrics.rollout_metrics(groups, groups, 0)
    metrics.total_tokens(groups)


def the_file(groups: list[Group], batch: TrainBatch) -> dict[str, float]:
    def iteration() -> None:
        if prepares := hasattr(log, "prepare_training"):
            log.prepare_training(1, groups, batch.mean_advantages())
            time.sleep(UPDATE_S)
        log.record_training(1, groups, batch.mean_advantages())
        figures["wait_s"] = time.perf_counter() - start - prepares * UPDATE_S
        log.close()

    with tempfile.TemporaryDirectory() as folder:
        settings: Any = SimpleNamespace(rollout_dir=folder, rollout_keep_ratio=1.0, streaming=False)
        log, figures, start = RunLog(settings, None), {}, time.perf_counter()
        whole = measured(iteration)
        [file] = Path(folder).iterdir()
        return figures | {
            "cpu_s": whole["cpu_s"],
            "gb": whole["gb"],
            "mb": file.stat().st_size / 1e6,
        }


if __name__ == "__main__":
    if sys.argv[-1].startswith("{"):
        print(json.dumps(measure(**json.loads(sys.argv[-1]))))
    else:
        from former import former_and_present

        for case in sys.argv[1:] or [*ADVANTAGES, "file", "rest"]:
            for code, figures in former_and_present(__file__, case=case):
                shown = (f"{name} {value:.2f}" for name, value in figures.items())
                print(f"{case:20} {code:8}", *shown, sep="  ", flush=True)
