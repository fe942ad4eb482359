"""Learning from the best episodes of a run."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rllib_llm.errors import ConfigError, DataError
from rllib_llm.rollout.records import SCHEMA
from tests.algorithms.helpers import rollouts_in, running
from tests.sft.helpers import marked, sequences_of, task_for, turns
from tests.tiny import ALPHABET

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
OTHER_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def write(file, *episodes):
    """As a model with another tokenizer and template would have left them."""
    rows = [
        {"group_id": group, "episode_id": f"{group}-{number}", "score": score, "source": "s"}
        | {"prompt": "[q]", "completion": reply, "messages": json.dumps(turns("q", reply))}
        | {"token_ids": [900, 901], "loss_mask": [False, True], "finish_reason": "stop"}
        | dict(*changes)
        for number, (group, reply, score, *changes) in enumerate(episodes)
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), file)


@pytest.fixture
def trial(tmp_path):
    trial = tmp_path / "experiment" / "trial_00000"
    write(
        trial / "rollouts" / "iteration_000001.parquet",
        (0, "fair", 0.5),
        (0, "best", 1.0),
        (0, "cut", 2.0, {"finish_reason": "length"}),
        (0, "failed", 2.0, {"error": "boom"}),
        (0, "ungraded", None),
        (1, "wrong", 0.0),
        (2, "weak", 0.25),
    )
    write(trial / "rollouts" / "iteration_000002.parquet", (3, "best", 1.0), (3, "fine", 0.75))
    write(trial / "rollouts" / "evaluation" / "iteration_000002.parquet", (0, "held out", 9.0))
    (trial / "progress.csv").write_text("prompt,completion\nnot,rows\n")
    (trial.parent / "experiment_state-2026.json").write_text("{}")
    return trial


def replies(task):
    return [text.partition("«")[2].removesuffix("<|end|>»") for text in marked(task)]


def test_the_best_of_each_group_is_learnt_once(tiny_model, trial):
    for folder in (trial, trial / "rollouts", trial.parent, [trial, trial]):
        assert replies(task_for(tiny_model, folder)) == ["best", "weak"]
    task = task_for(tiny_model, trial, min_episode_score=0.5, best_episodes_per_group=2)
    assert replies(task) == ["best", "fair", "fine"]
    assert task.prompts["train"][0].location == "iteration_000001.parquet row 2"
    assert task.notes[0].endswith(
        "3 are learnt from. Left out: 1 cut off, 2 failed or without a score, "
        "2 without a score of at least 0.5, 1 duplicates."
    )


def test_rollouts_that_rollout_dir_has_moved_are_found(tiny_model, trial, tmp_path):
    shutil.move(trial / "rollouts", tmp_path / "moved" / "experiment" / trial.name)
    with pytest.raises(DataError, match="has no rollouts of training"):
        task_for(tiny_model, trial)
    (trial / "params.json").write_text(json.dumps({"rollout_dir": str(tmp_path / "moved")}))
    assert replies(task_for(tiny_model, trial)) == ["best", "weak"]


def test_what_would_bring_in_poor_or_held_out_episodes_is_refused(tiny_model, trial):
    with pytest.raises(DataError, match="held-out episodes, which are never learnt from"):
        task_for(tiny_model, trial / "rollouts" / "evaluation")
    with pytest.raises(DataError, match="is a rollout file"):
        task_for(tiny_model, trial / "rollouts" / "*.parquet")
    with pytest.raises(DataError, match=r"The best score is 1\. Lower min_episode_score"):
        task_for(tiny_model, trial, min_episode_score=1.5)
    with pytest.raises(ConfigError, match="names no run's folder"):
        task_for(tiny_model, [{"messages": turns("q", "1")}], min_episode_score=1)
    (trial / "rollouts" / "iteration_000003.parquet").write_text("half a file")
    with pytest.raises(DataError, match=r"iteration_000003\.parquet is no sound rollout file"):
        task_for(tiny_model, trial)


def test_a_run_s_own_tokens_are_kept_and_another_template_gets_its_messages(tiny_model, tmp_path):
    rows = [{"prompt": turns("one", "example", "two")}]
    settings = {"dataset": rows, "rollout_dir": tmp_path, "stop_strings": list(ALPHABET[:26])}
    with running(
        tiny_model, reward=lambda completions, **_: [*map(len, completions)], **settings
    ) as grpo:
        grpo.train()
    played = {tuple(row["token_ids"]): row for row in rollouts_in(tmp_path)}
    sequences = sequences_of(task_for(tiny_model, tmp_path))
    sources = [played[tuple(sequence.token_ids)] for sequence in sequences]
    assert len(sources) > 1
    for sequence, source in zip(sequences, sources, strict=True):
        rivals = [row for row in played.values() if row["group_id"] == source["group_id"]]
        assert source["score"] == max(r["score"] for r in rivals if r["finish_reason"] == "stop")
        assert sequence.loss_mask.tolist() == source["loss_mask"]
    assert marked(task_for(tiny_model, tmp_path, chat_template=OTHER_TEMPLATE)) == [
        f"u:one<|end|>a:example<|end|>u:two<|end|>a:«{row['completion']}<|end|>»" for row in sources
    ]


def test_released_rollout_files_are_read():
    folder = RELEASED / "recipes" / "full" / "rollouts"
    task = task_for(str(RELEASED / "task" / "model"), folder, min_episode_score=-9)
    finished = [row["token_ids"] for row in rollouts_in(folder) if row["finish_reason"] == "stop"]
    learnt = [sequence.token_ids.tolist() for sequence in sequences_of(task)]
    assert learnt and all(ids in finished for ids in learnt)


def test_another_model_gets_each_context_apart_and_no_calls_or_pictures(tiny_model, tmp_path):
    restarted = turns("q", "1") + [
        message | {"context": 1} | ({"is_given": True} if message["content"] == "given" else {})
        for message in turns("r", "given", "s", "2")
    ]
    with_tool = [*turns("q", "call"), {"role": "tool", "content": "7"}]
    with_picture = [turns("q")[0] | {"images": ["<image:0>"]}, turns("q", "seen")[1]]
    episodes = {"1\n2": restarted, "call": with_tool, "seen": with_picture}
    write(
        tmp_path / "iteration_000001.parquet",
        *((n, r, 1.0, {"messages": json.dumps(episodes[r])}) for n, r in enumerate(episodes)),
    )
    task = task_for(tiny_model, tmp_path, chat_template=OTHER_TEMPLATE)
    assert marked(task) == [
        "u:q<|end|>a:«1<|end|>»",
        "u:r<|end|>a:given<|end|>u:s<|end|>a:«2<|end|>»",
    ]
    assert "1 with pictures" in task.notes[0] and "another model's format" in task.notes[1]
