import json

from rllib_llm.envs.session import EnvSession
from tests.rewards.helpers import make_row


def open_session(make_env, row=None, seed=1, max_observation_chars=1000):
    return EnvSession(
        make_env, row or make_row(), seed, max_observation_chars=max_observation_chars
    )


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
