"""The engines and the update on the posing device, against the same code on the CPU.

The device changes torch for the whole process, so `test_posing.py` runs this file in its own.
"""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from rllib_llm.engines.interface import Sampling
from rllib_llm.engines.paged import PagedEngine
from rllib_llm.engines.plain import PlainEngine
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.modeling.transfer import on_device
from rllib_llm.training.adamw_8bit import moment_bytes
from rllib_llm.training.objective import Objective
from rllib_llm.training.optimizer import Optimizer, StepSettings, default_adamw
from rllib_llm.training.reference import initial_adapter, separate_model
from rllib_llm.training.samples import Sample, gather
from rllib_llm.training.update import Updater, UpdateRequest
from tests.architectures import save_architecture
from tests.engines.test_engines import finish, generate, requests_for
from tests.plain import branching_sequences, plain_outputs, sequence_of, stock_model
from tests.posing.device import CPU, DEVICE, MixedDevices, posing
from tests.posing.memory import device_memory

BF16, LORA, PLAIN = {"precision": "bf16"}, {"lora_rank": 4}, {"prefix_tree": False}
CRITIC, CHECKPOINTING = {"has_value_head": True}, {"activation_checkpointing": True}
OFFLOAD = {"offload": True}
NARROWED = Sampling(0.7, top_p=0.9, top_k=20, min_p=0.01, repetition_penalty=1.2)
STEP = StepSettings(1e-3, vf_lr=1e-3, grad_clip=0.01)


@pytest.fixture
def waits():
    with posing() as waits:
        yield waits


@pytest.fixture
def spec_of(tmp_path_factory):
    def make(name, options):
        fields = {key: value for key, value in options.items() if key not in OFFLOAD}
        return ModelSpec(save_architecture(name, tmp_path_factory), cpu_kernels=False, **fields)

    return make


def policy_on(device, spec):
    return load_policy(spec, bound_for=device).to(device)


def engine_on_device(spec):
    policy = policy_on(DEVICE, spec)
    return (PagedEngine if policy.uses_tree else PlainEngine)(policy)


def sample_two_turns(spec):
    engine = engine_on_device(spec)
    with engine.session(NARROWED):
        first = finish(engine, requests_for(samples=2, max_tokens=5, may_continue=True))
        contexts = [[*request.context, *request.token_ids, 7] for request in first[:2]]
        return first + finish(engine, requests_for(contexts, samples=1, max_tokens=5))


def waits_per_decoding_step(spec, waits):
    """From two lengths of reply, which cancels what it takes to admit the requests."""
    engine, counts = engine_on_device(spec), []
    for length in (8, 24):
        requests = requests_for([[4, 5, 6], [4, 5, 7]], max_tokens=length)
        waits.clear()
        endless = [dataclasses.replace(r, ends_turn=lambda _: False) for r in requests]
        generate(engine, endless, NARROWED)
        counts.append(len(waits))
    return (counts[1] - counts[0]) / 16


def samples_to_train():
    rng, names = np.random.default_rng(0), ("advantages", "returns")
    return [
        Sample(each, 0, {name: rng.standard_normal(each.num_sampled, "f") for name in names}, 0.1)
        for each in branching_sequences(prompts=3, samples=1)
    ]


def train(device, spec, offload=False):
    """A reference's pass, a step, a resume and another step."""
    policy, samples = policy_on(device, spec), samples_to_train()
    if spec.uses_lora:
        reference = initial_adapter(policy)
    else:
        frozen = load_policy(spec, trainable=False, bound_for=device)
        reference = separate_model(frozen if offload else frozen.to(device), device, offload)
    objective = Objective(
        kl_coeff=0.1, entropy_coeff=0.01, vf_loss_coeff=0.5, importance_cap=2.0, clip_dual=3.0
    )
    state = {}
    for batch in (samples[:2], samples[2:]):
        optimizer = Optimizer(policy, offload)
        optimizer.load({name: tensor.cpu() for name, tensor in state.items()})
        updater = Updater(policy, optimizer)
        with reference() as model:
            updater.score(model, batch, "reference_logprobs", 1.0, 256)
        if spec.has_value_head:
            updater.score(policy, batch, "old_logprobs", 1.0, 256)
        updater.update(UpdateRequest([batch], [STEP], objective, 1))
        state = optimizer.state()
    moments = [tensor for name, tensor in state.items() if name.endswith("/exp_avg")]
    assert {tensor.device for tensor in moments} == {CPU if offload else device}
    assert spec.uses_lora or frozen.device == (CPU if offload else device)
    assert {(w.device, w.dtype) for w in policy.trainable_weights().values()} == {
        (device, torch.float32)
    }
    scores = [gather(samples, name) for name in ("reference_logprobs", "old_logprobs")]
    return torch.cat([tensor.cpu().flatten() for tensor in moments]), *scores


def waits_per_micro_batch(spec, waits):
    """Between the start of an update's first micro-batch and that of its last."""
    policy, counts = policy_on(DEVICE, spec), []
    updater = Updater(policy, Optimizer(policy))
    updater.on_progress = lambda done, total: counts.append(len(waits))
    updater.update(UpdateRequest([samples_to_train()], [STEP], Objective(), 1))
    return (counts[-1] - counts[0]) / (len(counts) - 1)


def table(*rows):
    cases = [pytest.param(*row, id="-".join([row[0], *row[1]])) for row in rows]
    return pytest.mark.parametrize(("name", "options"), cases)


@table(
    ("llama", {}), ("gemma2", BF16 | LORA), ("llama", PLAIN | BF16), ("qwen3_5_text", LORA | BF16)
)
def test_an_engine_reports_the_stock_models_log_probs(waits, spec_of, name, options):
    spec = spec_of(name, options)
    requests = sample_two_turns(spec)
    sequences = [sequence_of(request.context, request.token_ids) for request in requests]
    expected = plain_outputs(stock_model(spec.model_id), sequences, 0.7)[0]
    gap = (torch.tensor([each for r in requests for each in r.logprobs]) - expected).abs().mean()
    assert 1e-4 < gap < 0.03 if spec.precision == "bf16" else gap < 1e-5


@table(
    ("llama", CRITIC | OFFLOAD),
    ("gemma2", BF16 | CHECKPOINTING),
    ("llama", BF16 | LORA | CRITIC | OFFLOAD),
    ("llama", PLAIN | BF16 | CRITIC | OFFLOAD),
    ("lfm2", LORA | CHECKPOINTING),
)
def test_training_equals_that_on_the_cpu(waits, spec_of, name, options):
    spec = spec_of(name, options)
    tolerance = 0.05 if spec.precision == "bf16" else 1e-4
    results = train(DEVICE, spec, "offload" in options), train(CPU, spec)
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("options", "limit"), [(BF16, 1 / 8), (PLAIN, 1 / 8)], ids=["paged", "plain"]
)
def test_how_often_an_engine_waits(waits, spec_of, options, limit):
    assert 0 < waits_per_decoding_step(spec_of("llama", options), waits) <= limit


# On the plain path, transformers asks whether the attention mask hides anything.
@pytest.mark.parametrize(
    ("options", "limit"), [(BF16 | LORA, 0), (PLAIN, 1)], ids=["tree", "plain"]
)
def test_how_often_an_update_waits(waits, spec_of, options, limit):
    assert waits_per_micro_batch(spec_of("llama", options | CHECKPOINTING), waits) <= limit


@pytest.mark.parametrize("kind", ["adamw", "adamw_8bit"])
def test_offload_lowers_the_steps_peak_and_changes_nothing_else(waits, spec_of, kind):
    peaks, results = [], []
    for offload in (True, False):
        policy = policy_on(DEVICE, spec_of("wide_llama", {}))
        weights = list(policy.trainable_weights().values())
        optimizer = Optimizer(policy, offload, [default_adamw(policy, STEP, weights, kind)])
        with device_memory() as memory:
            for _ in range(2):
                for weight in weights:
                    weight.grad = weight.detach().clone()
                optimizer.step(STEP)
        peaks.append(memory.peak)
        results.append([weight.cpu() for weight in weights])
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert peaks[1] - peaks[0] > 0.8 * sum(moment_bytes(w.shape, kind) for w in weights)


class TestPlantedMistakes:
    """None of them would change anything on a CPU."""

    @pytest.fixture
    def spec(self, waits, spec_of):
        return spec_of("llama", CRITIC)

    @pytest.mark.parametrize("run", [sample_two_turns, functools.partial(train, DEVICE)])
    def test_inputs_stay_on_the_host(self, spec, monkeypatch, run):
        monkeypatch.setattr(on_device, "__code__", (lambda a, _: torch.from_numpy(a)).__code__)
        with pytest.raises(MixedDevices):
            run(spec)

    def test_the_value_head_stays_on_the_host(self, spec, monkeypatch):
        monkeypatch.setattr(Policy, "to", lambda self, device: self.model.to(device) and self)
        with pytest.raises(MixedDevices, match="addmm"):
            train(DEVICE, spec)

    def test_restored_moments_stay_on_the_host(self, spec, monkeypatch):
        def load_onto_the_host(self, tensors, load=Optimizer.load):
            load(self, tensors)
            self._move_moments(self._owners, to_host=True)

        monkeypatch.setattr(Optimizer, "load", load_onto_the_host)
        with pytest.raises(MixedDevices, match="exp_avgs"):
            train(DEVICE, spec)

    def test_numpy_reads_from_the_device(self, spec, monkeypatch):
        monkeypatch.setattr("rllib_llm.training.update.scatter", lambda _, name, t: t.numpy())
        with pytest.raises(RuntimeError, match="numpy"):
            train(DEVICE, spec)

    def test_autocast_names_the_cpu(self, waits, spec_of, monkeypatch):
        monkeypatch.setattr(Policy, "autocast", lambda _: torch.autocast("cpu", torch.bfloat16))
        with pytest.raises(RuntimeError, match="dtype"):
            sample_two_turns(spec_of("llama", BF16))

    def test_copies_to_the_device_block(self, waits, spec_of, monkeypatch):
        monkeypatch.setattr(on_device, "__code__", (lambda a, d: torch.tensor(a).to(d)).__code__)
        assert waits_per_micro_batch(spec_of("llama", {}), waits) > 1

    def test_each_step_checks_its_logits(self, spec, waits, monkeypatch):
        logits = Policy.logits
        monkeypatch.setattr(Policy, "logits", lambda p, x: logits(p, x) if x.any() else None)
        assert waits_per_decoding_step(spec, waits) > 1


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.nonzero,
        torch.Tensor.unique,
        lambda ids: ids.tolist(),
        lambda ids: ids[ids > 0],
        lambda ids: ids[[0, 1]],
        lambda ids: ids.repeat_interleave(ids),
        lambda ids: torch.tensor([1, 2], device=ids.device),
        lambda ids: torch.empty(3).copy_(ids),
    ],
)
def test_the_device_notes_each_kind_of_wait(waits, read):
    read(torch.arange(3, device=DEVICE))
    assert len(waits) == 1
