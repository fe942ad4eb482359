"""The task of every row. It is an env, because a grading process takes a second to start."""

from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.envs import TextEnv
from tests.agents.plain import score_of

# They share a header, and are longer than the architectures' sliding windows.
PROMPTS = ["task: one", "task: another"]


def reward_function(completions, **_):
    return [score_of(completion) for completion in completions]


def error_at(token_ids):
    return 0.25 * (token_ids % 5 - 2)


class Misreports(TextEnvRunner):
    """Its log-probs are off by `error_at` each token, so importance ratios are not all 1."""

    def sample(self, request):
        groups = super().sample(request)
        for each in (s for group in groups for e in group.episodes for s in e.sequences):
            each.logprobs[:] += error_at(each.token_ids[each.loss_mask])
        return groups


class ScoresLastReply(TextEnv):
    def __init__(self, turns=1):
        self.turns_left = turns

    def step(self, action):
        self.turns_left -= 1
        if self.turns_left:
            return "again", 0.0, False, False, {}
        return [], score_of(action), True, False, {}
