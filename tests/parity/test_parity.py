"""Two iterations through the public API, against the same on plain transformers."""

import contextlib
import copy
import itertools
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import rllib_llm
from rllib_llm.cpu_kernels import experts
from rllib_llm.cpu_kernels.kernels import Kernels
from rllib_llm.modeling.policy import Policy
from tests.algorithms.helpers import tensors_of
from tests.algorithms.test_nodes import second_node
from tests.architectures import save_architecture
from tests.families import IMAGE, family_folder, save_family
from tests.parity import reference
from tests.parity.rows import ROWS, TRUNKS, TWO_TO_A_NODE
from tests.parity.task import PROMPTS, Misreports, ScoresLastReply, error_at, score_of

SETTINGS = {
    "env": ScoresLastReply,
    "dataset": [{"prompt": prompt} for prompt in PROMPTS],
    "eval_dataset": [{"prompt": prompt} for prompt in PROMPTS],
    "evaluation_interval": None,
    "num_unique_prompts_per_iter": 2,
    "generations_per_prompt": 3,
    "max_response_tokens": 5,
    "temperature": 0.7,
    "lr": 3e-3,
    "weight_decay": 0.1,
    "max_logprob_gap": None,  # Planted faults must reach the checks below.
}
ONE_PROCESS = {"num_learners": 0, "num_env_runners": 0, "sharding": "ddp"}
ONE_PROCESS |= {"sequence_parallel_size": 1, "custom_resources_per_learner": {}}


@dataclass
class Iteration:
    result: dict
    episodes: list
    weights: dict
    optimizer: dict


class Run:
    """What a user can see of a row's run.

    It has two iterations, because the first gives no gradient to half of a new adapter, to the KL
    penalty, or through the value head.
    """

    def __init__(self, row, tmp_path_factory):
        self.row, self.folder = row, tmp_path_factory.mktemp("run")
        self.config = config_of(row, self.folder, tmp_path_factory)
        with self._built() as algorithm:
            self.initial_weights = tensors_of(algorithm)
            self.iterations = [self._train(algorithm)]
            checkpoint = algorithm.save_to_path(self.folder / "checkpoint")
            self.iterations.append(self._train(algorithm))
            self.evaluation = algorithm.evaluate()
            self.held_out = self._episodes("evaluation/iteration_000002")
            self.exports = [algorithm.export_pretrained(self.folder / "model")]
            if self.config.lora_rank or row.adapter:
                adapter = algorithm.export_pretrained(self.folder / "adapter", merge_lora=False)
                self.exports.append(adapter)
            # New actors would take a minute to start, so remote ones are set back instead.
            with contextlib.nullcontext(algorithm) if row.is_remote else self._built() as resumed:
                resumed.restore_from_path(checkpoint)
                self.resumed = self._train(resumed)
            self.moved = (
                list(self._moved(algorithm, checkpoint)) if self.config.num_learners else []
            )
        self.references = list(self._references())

    @contextlib.contextmanager
    def _built(self, **changes):
        algorithm = self.config.copy(copy_frozen=False).update_from_dict(changes).build_algo()
        try:
            yield algorithm
        finally:
            algorithm.stop()

    def _moved(self, algorithm, checkpoint):
        """The second iteration in one process, and then in these learners from that one's save."""
        with self._built(**ONE_PROCESS) as alone:
            alone.restore_from_path(checkpoint)
            saved_alone = alone.save_to_path(self.folder / "saved_alone")
            yield self._train(alone)
        algorithm.restore_from_path(saved_alone)
        yield self._train(algorithm)

    def _train(self, algorithm):
        result = algorithm.train()
        episodes = self._episodes(f"iteration_{result['training_iteration']:06d}")
        return Iteration(
            result, episodes, tensors_of(algorithm), tensors_of(algorithm, "optimizer")
        )

    def _episodes(self, name):
        return pq.read_table(self.folder / "rollouts" / f"{name}.parquet").to_pylist()

    def gradient(self, number):
        """After clipping. Adam's first moment is its moving average."""
        beta = self.config.adam_betas[0]

        def moment(number, name):
            return self.iterations[number].optimizer[f"{name}/exp_avg"] if number >= 0 else 0

        return {
            name: (moment(number, name) - beta * moment(number - 1, name)) / (1 - beta)
            for name in self.initial_weights
        }

    def _references(self):
        """The reference before each iteration, and after the last.

        It steps with the run's gradients, because Adam would magnify the rounding of those near 0.
        """
        plain = reference.Reference(self.config, self.initial_weights, self.row.in_peft)
        for number in range(len(self.iterations)):
            yield copy.deepcopy(plain)
            plain.step(self.gradient(number))
        yield plain


def model_of(row, tmp_path_factory):
    if not row.is_family:
        return save_architecture(row.architecture, tmp_path_factory)
    if row.architecture == "gemma4":
        # Its forward pass reads a picture's placeholder as padding, so none may be sampled.
        return save_family("gemma4", tmp_path_factory.mktemp("gemma4"), vocab_size=IMAGE)
    return family_folder(row.architecture, tmp_path_factory)


def config_of(row, folder, tmp_path_factory):
    settings = SETTINGS | row.settings | {"rollout_dir": folder / "rollouts"}
    settings["model_id"] = model_of(row, tmp_path_factory)
    if teacher := settings.get("teacher_model_id"):
        settings["teacher_model_id"] = save_architecture(teacher, tmp_path_factory)
    if row.adapter:
        torch.manual_seed(0)
        model = peft.get_peft_model(
            reference.load(settings["model_id"]), peft.LoraConfig(**row.adapter)
        )
        model.save_pretrained(folder / "initial_adapter")
        settings["model_id"] = folder / "initial_adapter"
    return getattr(rllib_llm, row.algorithm).get_default_config().update_from_dict(settings)


def assert_logprobs(run, model, episodes, temperature):
    for episode in episodes:
        expected = reference.logprobs_of(model, episode, temperature)
        if run.config.env_runner_cls is Misreports:
            expected += error_at(reference.sampled_tokens(episode))
        assert_close(torch.tensor(episode["logprobs"]), expected, atol=1e-4, rtol=0)


def count_replies(episode):
    return sum(is_sampled for is_sampled, _ in itertools.groupby(episode["loss_mask"]))


def check_sampling(run):
    for number, iteration in enumerate(run.iterations):
        assert len(iteration.episodes) == 6 * run.row.num_sequences
        turns = {e["episode_id"]: len(e["turn_rewards"]) for e in iteration.episodes}
        assert sum(map(count_replies, iteration.episodes)) == sum(turns.values())
        plain = run.references[number]
        assert_logprobs(run, plain.model, iteration.episodes, SETTINGS["temperature"])
        if run.config.env_runner_cls is Misreports:
            assert_importance_metrics(iteration.result, *plain.importance(iteration.episodes))
        else:
            assert iteration.result["rollout/logprob_gap"] < 1e-4


def assert_importance_metrics(result, weights, is_kept):
    masked, effective = 1 - is_kept.float().mean(), weights.mean() ** 2 / weights.square().mean()
    assert 0 < masked < 1
    assert result["rollout/importance_masked_ratio"] == pytest.approx(masked.item(), abs=1e-6)
    assert result["rollout/effective_sample_size"] == pytest.approx(effective.item(), rel=1e-4)


def check_update(run):
    for number, iteration in enumerate(run.iterations):
        expected, norm = run.references[number].gradient(iteration.episodes)
        assert norm > 0.01
        assert iteration.result["actor/grad_norm"] == pytest.approx(norm, rel=1e-4)
        largest = max(gradient.abs().max().item() for gradient in expected.values())
        assert_close(run.gradient(number), expected, atol=1e-4 * largest, rtol=0)
        stepped = run.references[number + 1].trained_weights()
        assert_close(iteration.weights, stepped, atol=1e-5, rtol=0)


def check_evaluation(run):
    model = run.references[-1].model
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.exports[0])
    scores = []
    each = run.row.num_sequences
    for prompt, episode in zip(PROMPTS, run.held_out[::each], strict=True):
        messages = [{"role": "user", "content": prompt}]
        opening = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert episode["token_ids"][: episode["loss_mask"].index(True)] == opening
    for episode in run.held_out:
        greedy = reference.predict(model, episode, temperature=1)[0].argmax(-1)
        assert reference.sampled_tokens(episode).tolist() == greedy.tolist()
        scores.append(score_of(last_reply(episode, tokenizer)))
    assert_logprobs(run, model, run.held_out, temperature=1)
    assert run.evaluation["evaluation/score/mean"] == pytest.approx(
        statistics.mean(scores[each - 1 :: each])
    )


def last_reply(episode, tokenizer):
    length = episode["loss_mask"][::-1].index(False)
    return tokenizer.decode(episode["token_ids"][-length:]).removesuffix(tokenizer.eos_token)


def check_resume(run):
    resumed, uninterrupted = run.resumed, run.iterations[1]
    # An agent's timing decides the engine's batches, and so the rounding of its log-probs.
    apart = {"logprobs": None} if run.config.agent else {}
    assert [e | apart for e in resumed.episodes] == [e | apart for e in uninterrupted.episodes]
    assert_close(resumed.weights, uninterrupted.weights, atol=0, rtol=0)
    assert_close(resumed.optimizer, uninterrupted.optimizer, atol=0, rtol=0)


def check_other_layouts(run):
    if run.moved:
        (alone, back), uninterrupted = run.moved, run.iterations[1]
        assert_close(alone.optimizer, uninterrupted.optimizer, atol=1e-5, rtol=1e-3)
        for key in ("actor/loss", "actor/entropy", "actor/grad_norm"):
            assert alone.result[key] == pytest.approx(uninterrupted.result[key], rel=1e-4, abs=1e-6)
        assert_close(back.weights, uninterrupted.weights, atol=0, rtol=0)
        assert_close(back.optimizer, uninterrupted.optimizer, atol=0, rtol=0)


@torch.no_grad()
def check_export(run):
    episode = run.iterations[1].episodes[0]
    expected, _ = reference.predict(run.references[-1].model, episode, temperature=1)
    untrained, _ = reference.predict(run.references[0].model, episode, temperature=1)
    assert (expected - untrained).abs().max() > 1e-3
    for folder in run.exports:
        found, _ = reference.predict(reference.load(folder), episode, temperature=1)
        assert_close(found, expected, atol=1e-4, rtol=0)


def check_export_is_whole(run):
    """It has the original's class, tensors and files. Only a head may be new, once it is untied."""
    exported = Path(run.exports[0])
    original = Path(reference.load(run.config.model_id).name_or_path)
    assert type(reference.load(exported)) is type(reference.load(original))
    before, after = (load_file(each / "model.safetensors") for each in (original, exported))
    assert all(name.endswith("lm_head.weight") for name in after.keys() - before.keys())
    assert {name: after[name].shape for name in before} == {n: t.shape for n, t in before.items()}
    for name in filter(re.compile("vis|projector|connector|mtp|eh_proj|enorm").search, before):
        assert torch.equal(after[name], before[name].float())
    for file in original.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            assert (exported / file.name).read_bytes() == file.read_bytes()


CHECKS = (check_sampling, check_update, check_evaluation, check_resume, check_export)
CHECKS += (check_export_is_whole, check_other_layouts)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=row.marks) for name, row in ROWS.items()],
)
def test_a_run_equals_the_reference(name, tmp_path_factory, request):
    row = ROWS[name]
    cluster = request.getfixturevalue("ray_cluster") if row.is_remote else None
    num_nodes = 2 * (row.settings.items() >= TWO_TO_A_NODE.items())
    with contextlib.ExitStack() as nodes:
        for _ in range(num_nodes):
            nodes.enter_context(second_node(cluster, resources={"seat": 2}))
        run = Run(row, tmp_path_factory)
    assert ("FSDP keeps 2 copies" in run.iterations[0].result["notes"]) == bool(num_nodes)
    if not row.is_family:
        assert ("prefix tree" in run.iterations[0].result["setup"]) == row.is_on_the_tree
    if row.settings.items() >= TRUNKS.items():  # Each sequence alone is over the budget.
        assert all(each.result["perf/tree_saved_ratio"] > 0.4 for each in run.iterations)
    for check in CHECKS:
        check(run)


@pytest.mark.parametrize("name", ["gpt2", "adapter with dropout"])
def test_the_checks_fail_if_rllib_may_turn_dropout_on(name, tmp_path_factory, monkeypatch):
    monkeypatch.delattr(Policy, "train")
    run = Run(ROWS[name], tmp_path_factory)
    for check in (check_sampling, check_update, check_evaluation, check_resume):
        with pytest.raises(AssertionError):
            check(run)


def test_the_wide_row_reaches_the_c_kernels_unless_they_are_off(
    build_kernels, tmp_path_factory, monkeypatch
):
    called, run_kernel = set(), Kernels.run
    monkeypatch.setattr(
        Kernels, "run", lambda self, name, *rest: called.add(name) or run_kernel(self, name, *rest)
    )
    Run(ROWS["CPU kernels off"], tmp_path_factory)
    assert called == set()
    Run(ROWS["CPU kernels"], tmp_path_factory)
    assert called >= {"multiply", "add_gradient", "before_attention", "after_attention"}


def test_the_experts_row_reaches_our_products(tmp_path_factory, monkeypatch):
    stacks, sink = [], experts.gradient_sink
    monkeypatch.setattr(experts, "gradient_sink", lambda stack: stacks.append(stack) or sink(stack))
    Run(ROWS["CPU kernels, experts"], tmp_path_factory)
    assert {stack.shape for stack in stacks} == {(4, 512, 256), (4, 256, 256)}


@pytest.mark.slow
@pytest.mark.thorough
def test_a_compiled_run_compiles_nothing_for_new_lengths(tmp_path, tmp_path_factory):
    torch.compiler.reset()
    config = config_of(ROWS["compiled"], tmp_path, tmp_path_factory)
    prompts = [{"prompt": "a" * length} for length in range(1, 100, 7)]
    algorithm = config.task(dataset=prompts).build_algo()
    try:
        with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError):
            algorithm.train()
        algorithm.train()
        with torch.compiler.set_stance("fail_on_recompile"):
            results = [algorithm.train() for _ in range(4)]
    finally:
        algorithm.stop()
    assert len({result["perf/total_num_tokens"] for result in results}) > 2
    assert all(result["actor/grad_norm"] > 0 for result in results)
