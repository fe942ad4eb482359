"""What `rllib-llm check` reports. A "problem" would fail the run; a "warning" may spoil it."""

from collections.abc import Iterator

import numpy as np
import torch

from rllib_llm.algorithms.placement import bundles_for, check_cluster_has
from rllib_llm.algorithms.sizing import host_bytes, longest_expected
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.envs.session import Opening
from rllib_llm.envs.spaces import as_messages
from rllib_llm.errors import ConfigError, EnvError
from rllib_llm.experiments.elsewhere import as_on_gpus, is_for_another_machine
from rllib_llm.experiments.finding import Finding
from rllib_llm.experiments.fitting import judge_footprint
from rllib_llm.experiments.footprint import Footprint
from rllib_llm.experiments.launch import preflight
from rllib_llm.experiments.machine import Machine
from rllib_llm.experiments.prepared import Prepared, prepare
from rllib_llm.experiments.preview import preview
from rllib_llm.experiments.spec import NamedExperiment
from rllib_llm.experiments.trained_tokens import describe_rows
from rllib_llm.reporting.causes import unusual_rate
from rllib_llm.rewards.grader import Submission
from rllib_llm.rewards.snapshots import Snapshot
from rllib_llm.task.task import Task
from rllib_llm.training.memory import FP32
from rllib_llm.training.metrics import GIB, mean
from rllib_llm.trajectory import Grade, Row

ROWS_MEASURED = 1000
ROWS_GRADED = 16
PROMPT_CHARS_SHOWN = 2000


def inspect_experiment(
    experiment: NamedExperiment,
    output: str,
    machine: Machine,
    wants_gpus: bool = False,
    num_sampled_groups: int = 0,
) -> Iterator[Finding]:
    runs_here = not is_for_another_machine(experiment, wants_gpus)
    prepared = prepare(experiment if runs_here else as_on_gpus(experiment))
    if num_sampled_groups and prepared.is_ours and prepared.variants[0].is_supervised:
        yield Finding("Note", "SFT samples nothing, so --sample has no replies to show for it.")
        num_sampled_groups = 0
    task = preflight(prepared, runs_here)
    if source := experiment.spec.start_from:
        yield Finding("Model", f"It starts from {source!r}, whose initial model stands in here.")
    if not runs_here:
        yield Finding("Machine", "This one cannot run it. It is checked as for GPUs and vLLM.")
    if prepared.is_sweep:
        yield Finding("Sweep", "The figures below are those of one trial.")
    if task is None:
        yield Finding("Config", "RLlib accepts it.")
        return
    config: ResolvedConfig = prepared.variants[0].resolved
    yield from (Finding("warning", note) for note in task.notes)
    yield from _prompts(task) if isinstance(task, Task) else describe_rows(task)
    if not config.can_evaluate:
        yield Finding("warning", "There is no eval_dataset, so nothing shows what generalises.")
    rows = f"{config.global_train_batch_size} rows a step"
    yield Finding("Batch", rows if config.is_supervised else str(config.batch_sizes))
    if isinstance(task, Task):
        yield from _players(task)
        yield from _rewards(task, config)
    yield from _resources(prepared, runs_here)
    footprint = Footprint(config, task, machine, longest_expected(task))
    if remark := unusual_rate(vars(config), footprint.sizes.total):
        yield Finding("warning", remark)
    yield from judge_footprint(footprint, experiment.spec, output, runs_here)
    needed = footprint.sizes.total * FP32 if num_sampled_groups else 0
    if needed > host_bytes() and not torch.cuda.is_available():
        size = f"{needed / GIB:.0f} GiB"
        yield Finding("problem", f"--sample needs {size} for the weights. Run it where you train.")
    elif num_sampled_groups and isinstance(task, Task):
        yield from preview(prepared.variants[0], task, num_sampled_groups)


def _spread_over(task: Task, split: str, count: int) -> list[Row]:
    if split not in task.prompts:
        return [row for row in [task.training_row(0)] if row]
    prompts = task.prompts[split]
    indices = np.unique(np.linspace(0, len(prompts) - 1, count).astype(int))
    return [prompts[int(index)] for index in indices]


def _prompts(task: Task) -> Iterator[Finding]:
    limits = task.spec.limits
    if not task.players["train", (row := _spread_over(task, "train", 1)[0]).part].agent:
        first = task.chat.prompt_text(task.try_env("train", row))
        more = len(first) - PROMPT_CHARS_SHOWN
        rest = f"[{more:,} more characters]" * (more > 0)
        yield Finding("Prompt", first[:PROMPT_CHARS_SHOWN] + rest)
    for split, prompts in task.prompts.items():
        text = f"{len(prompts):,} rows, {prompts.num_unanswered:,} without an answer"
        rows = _spread_over(task, split, ROWS_MEASURED) if split in task.lengths else []
        if rows := [row for row in rows if task.lengths[split].covers(row)]:
            lengths = [task.lengths[split].length_of(row) for row in rows]
            points = np.percentile(lengths, [50, 90, 99, 100], method="higher")
            text += "; prompt tokens: median {:,}, 90% {:,}, 99% {:,}, longest {:,}".format(*points)
            text += f" (of {len(rows):,} rows)" * (len(rows) < len(prompts))
        yield Finding("Train" if split == "train" else "Held out", text)
    yield Finding(
        "Limits",
        f"{limits.max_prompt_tokens:,} tokens for a prompt, {limits.max_response_tokens:,} for a "
        f"reply, {limits.max_episode_tokens:,} for an episode",
    )


def _players(task: Task) -> Iterator[Finding]:
    prompts = task.prompts.get("train")
    rows = (
        [prompts[part.start] for part in prompts.parts]
        if prompts
        else _spread_over(task, "train", 1)
    )
    for player, row in {task.players["train", row.part]: row for row in reversed(rows)}.items():
        if player.agent:
            yield Finding("Agent", f"{player.agent.name} loads. It has not been run.")
        elif not player.shows_the_rows_prompt:
            yield _first_step(task, row)


def _first_step(task: Task, row: Row) -> Finding:
    try:
        task.try_env("train", row, reply="")
    except EnvError as error:
        return Finding("problem", str(error))
    except ConfigError as error:
        return Finding("warning", f"After an empty reply: {error} A model may write anything.")
    return Finding("Env", "It starts, and takes an empty reply.")


def _rewards(task: Task, config: ResolvedConfig) -> Iterator[Finding]:
    with task.spec.open() as rules_for:
        for split in task.prompts or ["train"]:
            references: list[Grade] = []
            blanks: list[Grade] = []
            for row in _spread_over(task, split, ROWS_GRADED):
                if grader := rules_for(split, row).grader:
                    answer = row.answer[0] if isinstance(row.answer, list) else row.answer
                    replies = [""] if answer is None else ["", str(answer)]
                    submissions = _submissions(task, split, row, replies)
                    blank, *reference = grader.submit(submissions).result()
                    blanks.append(blank)
                    references += reference
            if blanks:
                names = ", ".join(task.spec.reward_names(split))
                yield from _judge(f"{names} ({split})", references, blanks, config)


def _submissions(task: Task, split: str, row: Row, replies: list[str]) -> list[Submission]:
    stand_in = Opening(as_messages(row.prompt or ""), None)  # An agent makes its own prompt.
    opening = stand_in if task.players[split, row.part].agent else task.try_env(split, row)
    return [
        Submission(
            row,
            task.chat.with_system_prompt(opening.messages),
            [{"role": "assistant", "content": reply}],
            task.chat.encode(reply).token_ids.tolist(),
            task.trainer_state(),
            column_names=task.spec.column_names.get(split, {}).get(row.part, ()),
            turn_rewards=[0.0],
            environment=Snapshot(opening.tool_objects) if opening.tool_objects else None,
        )
        for reply in replies
    ]


def _judge(
    name: str, references: list[Grade], blanks: list[Grade], config: ResolvedConfig
) -> Iterator[Finding]:
    right, empty = (mean(g.score for g in grades if not g.error) for grades in (references, blanks))
    shown = f"reference answers {right:.3g}, " if references else ""
    yield Finding("Reward", f"{name}: {shown}an empty reply {empty:.3g}, over {len(blanks)} rows")
    if errors := [grade.error for grade in references + blanks if grade.error]:
        total = len(references) + len(blanks)
        topic = "problem" if len(errors) > config.max_failure_ratio * total else "warning"
        yield Finding(topic, f"{len(errors)} of {total} gradings failed. The first:\n{errors[0]}")
    elif all(grade.score is None for grade in references + blanks):
        yield Finding("problem", "The reward applies to none of these rows. Check answer_key.")
    elif references and not right > empty:
        yield Finding(
            "warning",
            "A bare reference answer scores no more than an empty reply. That is right only if "
            "the reward asks for a format. Otherwise check answer_key and the reward.",
        )


def _resources(prepared: Prepared, runs_here: bool) -> Iterator[Finding]:
    bundles = bundles_for(prepared.variants[0])
    cpus, gpus = (sum(bundle.get(name, 0) for bundle in bundles) for name in ("CPU", "GPU"))
    yield Finding("Needs", f"{cpus:g} CPUs and {gpus:g} GPUs for each trial")
    try:
        check_cluster_has(bundles if runs_here else [])
    except ConfigError as error:
        yield Finding("warning", f"On this machine alone: {error}")
