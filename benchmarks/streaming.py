"""A simulation of streaming on GPUs: python benchmarks/streaming.py [RUN...]

The algorithm, its runner actors, the scheduler and the graders are real. The engine and the update
only sleep, for as long as the costs below say, on a clock that runs faster.
"""

import contextlib
import gc
import re
import sys
import tempfile
import time
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

import balancing
import numpy as np
import ray
import torch
from balancing import PROMPT_TOKENS, SPREADS, simulated

from rllib_llm import GRPO, GRPOConfig

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.tiny import save_tiny_model, tiny_tokenizer

# For the three runs of SPREADS: their replies per GPU and step, and their update's time over their
# generation's, when all GPUs do both in turn. The learner gets as many GPUs as the runners.
REPLIES_PER_GPU = 64, 64, 128
UPDATE_OVER_GENERATION = 0.80, 0.65, 0.49

# Qwen2.5-7B in bf16 on an H100, at 70% of its 3.35 TB/s and 40% of its 989 TFLOPS.
BYTES_PER_S, FLOPS = 0.7 * 3.35e12, 0.4 * 989e12
WEIGHTS_S = 15.2e9 / BYTES_PER_S  # Every decoding step reads all weights,
CONTEXT_TOKEN_S = 57_344 / BYTES_PER_S  # and the keys and values of every context.
TOKEN_S = 15.2e9 / FLOPS  # The arithmetic for a token, in decoding and in prefill.
SEATS, CACHED_TOKENS = 256, 900_000  # For each GPU. The cache takes 52 of its 80 GB.
SYNC_S = 6  # What other frameworks report for new weights of this size.

# The batch is a 32nd of theirs, on as many times fewer GPUs. Its longest reply is so shorter.
PROMPTS, GENERATIONS, RUNNERS, ITERATIONS = 32, 8, 2, 24
SCALE = 64  # One token here stands for so many.
GENERATION_S = 1.6  # The clock is set so that a batch's generation takes this long.
MODES = {
    "max_staleness: 0": {},
    "overlap, 2": {"max_staleness": 2},
    "streaming, 2": {"max_staleness": 2, "streaming": True},
    "streaming, 4": {"max_staleness": 4, "streaming": True},
    "in turn on all GPUs": {},
}


@dataclass(eq=False)
class Reply:
    """Lengths are in real tokens."""

    request: object
    length: int
    done: int = 0
    version: int = 0


class SleepingEngine:
    """Continuous batching on `gpus` evenly loaded GPUs."""

    weight_version = 0

    def __init__(self, lengths, gpus, speed, tokenizer):
        self.lengths, self.gpus, self.speed, self.tokenizer = lengths, gpus, speed, tokenizer
        self.word, self.end = tokenizer.convert_tokens_to_ids("a"), tokenizer.eos_token_id
        self.waiting, self.running, self.drawn = deque(), [], Counter()
        self.free_at, self.is_idle = 0.0, True

    @contextlib.contextmanager
    def session(self, sampling):
        self.free_at, self.is_idle = time.monotonic(), False
        try:
            yield
        finally:
            self.waiting, self.running, self.is_idle = deque(), [], True

    @contextlib.contextmanager
    def new_weights(self, version):
        """As our vLLM engine does, it then reads the replies in flight again."""
        if self.is_idle:
            self.free_at = time.monotonic()
        yield
        self.weight_version = version
        self.sleep(SYNC_S + TOKEN_S * self.cached() / self.gpus)

    def submit(self, request):
        if self.is_idle:
            self.free_at, self.is_idle = time.monotonic(), False
        row = int(re.search(r"\d+", self.tokenizer.decode(request.context))[0])
        self.waiting.append(Reply(request, self.lengths[row, self.drawn[row] % GENERATIONS]))
        self.drawn[row] += 1

    def step(self):
        self.sleep(self.decode())
        finished = [reply for reply in self.running if reply.done == reply.length]
        self.running = [reply for reply in self.running if reply.done < reply.length]
        self.is_idle = not (self.running or self.waiting)
        for reply in finished:
            count, request = round(reply.length / SCALE), reply.request
            request.token_ids = [self.word] * (count - 1) + [self.end]
            request.logprobs, request.stopped = [-1.0] * count, True
            request.weight_versions = [reply.version] * count
        return [reply.request for reply in finished]

    def decode(self):
        """Takes up to 2 x SCALE decoding steps at once, and returns their seconds."""
        prefilled, room = 0, CACHED_TOKENS * self.gpus - self.cached()
        while self.waiting and len(self.running) < SEATS * self.gpus and room > prefilled:
            self.running.append(self.waiting.popleft())
            self.running[-1].version = self.weight_version
            prefilled += PROMPT_TOKENS
        sampled = attended = longest = 0
        for reply in self.running:
            steps = min(2 * SCALE, reply.length - reply.done)
            attended += steps * (PROMPT_TOKENS + reply.done + steps / 2)
            sampled, longest = sampled + steps, max(longest, steps)
            reply.done += steps
        shared = TOKEN_S * (prefilled + sampled) + CONTEXT_TOKEN_S * attended
        return WEIGHTS_S * longest + shared / self.gpus

    def cached(self):
        return sum(PROMPT_TOKENS + reply.done for reply in self.running)

    def sleep(self, seconds):
        """Until a fixed time, since the fast clock would magnify the CPU's work between steps."""
        self.free_at += seconds / self.speed
        time.sleep(max(self.free_at - time.monotonic(), 0))


class SleepingGRPO(GRPO):
    """No group has a gradient, so the real update costs next to nothing."""

    def estimate_advantages(self, groups):
        lengths = [SCALE * e.response_length for group in groups.kept for e in group.episodes]
        self.trained += lengths
        seconds = self.seconds_per_token * (sum(lengths) + PROMPT_TOKENS * len(lengths))
        self.seconds_slept += seconds
        until, batch = time.monotonic() + seconds, super().estimate_advantages(groups)
        time.sleep(max(until - time.monotonic(), 0))
        return batch


def generation_seconds(lengths, gpus):
    """The mean for a batch that has the runners to itself."""
    total, batches = 0.0, np.split(lengths, len(lengths) // PROMPTS)
    for batch in batches:
        seconds = [0.0] * RUNNERS
        for number in range(RUNNERS):
            engine = SleepingEngine(lengths, gpus, 1, tiny_tokenizer())
            engine.waiting += (Reply(None, length) for length in batch[number::RUNNERS].flat)
            while engine.waiting or engine.running:
                seconds[number] += engine.decode()
                engine.running = [reply for reply in engine.running if reply.done < reply.length]
        total += max(seconds)
    return total / len(batches)


def config_for(model, rows, **settings):
    return GRPOConfig().update_from_dict(
        {
            "model_id": model,
            "dataset": [{"prompt": str(row)} for row in range(rows)],
            "eval_dataset": [{"prompt": "0"}] * RUNNERS,
            "evaluation_interval": 0,
            "eval_generations_per_prompt": GENERATIONS,
            "eval_temperature": 1,
            "reward": lambda completions, **_: [0.0] * len(completions),
            "num_unique_prompts_per_iter": PROMPTS,
            "generations_per_prompt": GENERATIONS,
            "max_response_tokens": 1000,
            "max_concurrent_episodes": 100_000,
            "max_logprob_gap": None,
            "num_env_runners": RUNNERS,
        }
        | settings
    )


def measure(algorithm, engine, seconds_per_token):
    """Tokens a second from the first prompt on, so that a stream pays for filling up."""

    def install(runner):
        runner._engine = engine
        gc.freeze()  # On the fast clock, a pass over the libraries' objects takes half a minute.

    algorithm.env_runner_group.foreach_env_runner(install)
    torch.set_num_threads(1)  # Threads that spin would take the runners' cores.
    algorithm.trained, algorithm.seconds_slept = [], 0.0
    algorithm.seconds_per_token = seconds_per_token
    algorithm.evaluate()  # This starts the graders.
    start = time.monotonic()
    results = [algorithm.train() for _ in range(ITERATIONS)]
    seconds = time.monotonic() - start
    oldest = max(result["rollout/staleness/max"] for result in results)
    lengths = np.sort(algorithm.trained)
    return lengths.sum() / seconds, algorithm.seconds_slept / seconds, oldest, lengths


def distance(first, second):
    """Kolmogorov and Smirnov's, between two sorted samples."""
    shares = [np.searchsorted(each, first, "right") / len(each) for each in (first, second)]
    return np.abs(shares[0] - shares[1]).max()


def compare(algorithm, model, run):
    lengths = np.array([sample.length - PROMPT_TOKENS for sample in simulated(*SPREADS[run])])
    lengths = lengths.reshape(balancing.PROMPTS, -1)[:, :GENERATIONS]
    gpus = PROMPTS * GENERATIONS / REPLIES_PER_GPU[run] / RUNNERS
    generation_s = generation_seconds(lengths, gpus)
    batch_tokens = (lengths.mean() + PROMPT_TOKENS) * PROMPTS * GENERATIONS
    per_token = UPDATE_OVER_GENERATION[run] * GENERATION_S / batch_tokens
    speed, rates = generation_s / GENERATION_S, []
    print(f"\nRun {run}: replies of {SPREADS[run]} tokens, at {speed:.0f} times real speed")
    cycle_s = generation_s * (1 + UPDATE_OVER_GENERATION[run]) + SYNC_S
    ideal = lengths.mean() * PROMPTS * GENERATIONS / cycle_s
    print(f"If only the sleeping took time, max_staleness: 0 would train {ideal:.0f} tokens/s.")
    print(
        "mode                 tokens/s  over 0  over overlap  learner busy  oldest  mean  99%  KS"
    )
    for name, settings in MODES.items():
        assert algorithm.reset(config_for(model, len(lengths), **settings).to_dict())
        pooled = 2 if name == "in turn on all GPUs" else 1
        engine = SleepingEngine(lengths, pooled * gpus, speed, tiny_tokenizer())
        rate, busy, oldest, trained = measure(algorithm, engine, per_token / pooled)
        if not rates:
            on_policy = trained
        rates.append(rate)
        over_overlap = f"{rate / rates[1]:.2f}" if len(rates) > 1 else ""
        print(
            f"{name:19}  {rate / speed:8.0f}  {rate / rates[0]:6.2f}  {over_overlap:>12}  "
            f"{busy:12.0%}  {oldest:6}  {trained.mean():.0f}  {np.quantile(trained, 0.99):.0f}  "
            f"{distance(on_policy, trained):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    ray.init(num_cpus=RUNNERS + 1, include_dashboard=False, log_to_driver=False)
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(folder, max_position_embeddings=2048)
        algorithm = SleepingGRPO(config_for(model, 1))
        try:
            for run in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(SPREADS)):
                compare(algorithm, model, run)
        finally:
            algorithm.stop()
