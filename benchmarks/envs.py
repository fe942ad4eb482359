"""Environments for the benchmarks."""

import time
import zlib

from rllib_llm.envs import TextEnv


class Waiting(TextEnv):
    """Stands for a slow tool or simulator."""

    def __init__(self, seconds):
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return "", 0.0, True, False, {}


class FourQuestions(TextEnv):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._question(), {}

    def step(self, action):
        return self._question(), zlib.crc32(action.encode()) / 2**32, False, False, {}

    def _question(self):
        left, right = self.np_random.integers(10, 100, 2)
        return f"What is {left} plus {right}? Answer in one sentence."
