"""The two halves of a session on a runner, between which a test changes the weights."""

from contextlib import ExitStack

import numpy as np

from rllib_llm.engines.interface import Request, Sampling

# vLLM caches prefixes in blocks of 128 tokens on a CPU.
CONTEXT = np.arange(140) % 30 + 4


def submitted(engine, seed):
    engine.submit(request := Request(CONTEXT, 12, seed, never))
    return request


def never(_):
    return False


def begin(runner):
    engine, runner.session, runner.change = runner.vllm, ExitStack(), ExitStack()
    runner.eos_ids, engine._eos_ids = engine._eos_ids, []
    runner.session.enter_context(engine.session(Sampling()))
    runner.requests = [submitted(engine, 0)]
    for _ in range(5):
        engine.step()
    runner.requests.append(submitted(engine, 1))
    runner.change.enter_context(engine.new_weights(3))


def end(runner):
    engine, returned = runner.vllm, []
    runner.change.close()
    runner.requests.append(submitted(engine, 2))
    with runner.session:
        while len(returned) < 3:
            returned += engine.step()
    engine._eos_ids = runner.eos_ids
    return runner.requests
