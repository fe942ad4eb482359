"""Trials with rollout files, and the data in a page that was made of them."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq

from tests.reporting.results import write_lines

BREAKOUT = "</script><!--<script>window.ran = 1</script><img src=a.png> $script &lt; \u202eend"


def episode(group, number, completion="Ada", score=1.0, later=(), **changes):
    question = changes.pop("question", "Who sent it?")
    messages = [("user", question), ("assistant", completion), *later]
    return {
        "group_id": group,
        "episode_id": f"{group}/{number}",
        "prompt": f"user: {question}",
        "completion": completion,
        "reference": "Ada Lovelace",
        "score": score,
        "advantage": None if score is None else score - 0.5,
        "finish_reason": "stop",
        "source": "letters",
        "row_index": group,
        "messages": json.dumps([{"role": role, "content": text} for role, text in messages]),
        "reward_parts": json.dumps({"correct": score}),
        "error": None,
        "thumbnails": None,
    } | changes


def write_trial(folder, rollout_files, results=({"training_iteration": 1, "reward": 0.5},)):
    """A file whose rows are None is broken."""
    write_lines(folder / "result.json", results)
    (folder / "rollouts" / "evaluation").mkdir(parents=True)
    for name, rows in rollout_files.items():
        file = folder / "rollouts" / f"{name}.parquet"
        if rows is None:
            file.write_bytes(b"PAR1")
        else:
            pq.write_table(pa.Table.from_pylist(rows), file)
    return folder


def write_seeds(folder, rewards, rollout_files=None, **metrics):
    """A sweep with a trial for each pair of a rate and a seed, with its rewards by iteration."""
    for number, ((lr, seed), curve) in enumerate(rewards.items()):
        results = [
            {"training_iteration": n, "critic/score/mean": reward, "done": n == len(curve)}
            | {"config": {"lr": lr, "seed": seed}, **metrics}
            for n, reward in enumerate(curve, 1)
        ]
        write_trial(folder / f"trial_{number:05d}", (rollout_files or {}).get(number, {}), results)
    return folder


def data_in(page, name):
    """The name is "report" or "rollout"."""
    return json.loads(
        re.search(f'<script id="{name}-data"[^>]*>(.*?)</script>', page.read_text())[1]
    )


def groups_in(page):
    return [group for file in data_in(page, "rollout")["files"] for group in file["groups"]]
