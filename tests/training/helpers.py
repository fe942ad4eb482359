import numpy as np

from rllib_llm.trajectory import Episode, Grade, Group, Row
from tests.plain import sequence_of


def episode_of(score, sequence=None, index=0, **fields):
    sequence = sequence or sequence_of([4, 5], [6])
    fields = {"turn_lengths": [sequence.num_sampled], "turn_rewards": [0.0], **fields}
    return Episode(index, [sequence], grade=Grade(score), **fields)


def group_of(scores, lengths=None, group_id=0, source="test"):
    rng = np.random.default_rng(group_id)
    prompt = rng.integers(4, 40, 5).tolist()
    episodes = [
        episode_of(score, sequence_of(prompt, rng.integers(4, 8, length).tolist()), index)
        for index, (score, length) in enumerate(
            zip(scores, lengths or [1] * len(scores), strict=True)
        )
    ]
    return Group(group_id, Row(group_id, source, f"row {group_id}", "same prompt"), episodes)
