"""A real vLLM in a real runner. `make test-vllm` runs these in an environment of their own."""

import pytest
import torch

from rllib_llm.algorithms.object_store import get_tensors
from tests.agents import plain
from tests.algorithms.helpers import (
    has_learned,
    learners_on_cpus,
    models_of,
    reset,
    rollouts_in,
    running,
    train,
)
from tests.algorithms.scores import varied_scores
from tests.algorithms.test_nodes import second_node
from tests.families import save_family
from tests.plain import plain_outputs, sequence_of, stock_model
from tests.tiny import save_tiny_model
from tests_vllm import in_flight, wires

# vLLM caches prefixes in blocks of 128 tokens on a CPU, so only a longer one can go stale.
LONG_ROWS = [{"prompt": "a long header. " * 12 + f"task {number}"} for number in range(4)]
SETTINGS = {"engine": "vllm", "dataset": LONG_ROWS, "temperature": 0.7, "precision": "fp32"}


@pytest.fixture(scope="module")
def model(ray_cluster, tmp_path_factory):
    """With tied embeddings, and a head size that vLLM has kernels for."""
    return save_tiny_model(
        tmp_path_factory.mktemp("model"), hidden_size=128, initializer_range=0.05
    )


def largest_gap(folder, rows):
    """Between vLLM's log-probs and those of the stock model in `folder`."""
    sequences = [
        sequence_of(
            row["token_ids"][: -len(row["logprobs"])], row["token_ids"][-len(row["logprobs"]) :]
        )
        for row in rows
    ]
    assert min(len(sequence.token_ids) for sequence in sequences) > 128
    expected = plain_outputs(stock_model(folder), sequences, SETTINGS["temperature"])[0]
    return (torch.tensor([v for row in rows for v in row["logprobs"]]) - expected).abs().max()


def assert_follows_the_learner(algorithm, model, folder):
    results = train(algorithm, 2)
    updated = algorithm.export_pretrained(folder / "updated")
    results += train(algorithm, 1)
    first, _, third = ([r for r in rollouts_in(folder) if r["iteration"] == n] for n in (1, 2, 3))
    assert largest_gap(model, first) < 1e-3
    assert largest_gap(updated, third) < 1e-3
    assert largest_gap(model, third) > 0.05
    assert all(result["rollout/logprob_gap"] < 1e-3 for result in results)
    assert "vllm engine" in results[0]["setup"]
    return results


def assert_replies_survive_new_weights(algorithm, folder, send=None):
    """After `assert_follows_the_learner`, when the runners are one update behind the learner."""
    models = {2: folder / "updated", 3: algorithm.export_pretrained(folder / "newest")}
    chunks = algorithm.weights.current.chunks
    on_runners(algorithm, in_flight.begin)
    if send:
        algorithm.learners.each(send)
    else:
        on_runners(algorithm, lambda it: it.load_weights(map(get_tensors, chunks)))
    for running_on, waiting, later in on_runners(algorithm, in_flight.end):
        assert running_on.weight_versions == [2] * 5 + [3] * 7
        assert waiting.weight_versions == later.weight_versions == [3] * 12
        for request in (running_on, waiting, later):
            sequence = sequence_of(request.context, request.token_ids)
            for version, model in models.items():
                expected = plain_outputs(stock_model(model), [sequence], 1.0)[0]
                gaps = (torch.tensor(request.logprobs) - expected).abs()
                is_own = torch.tensor(request.weight_versions) == version
                assert (gaps[is_own] < 1e-3).all()
                assert is_own.all() or gaps[~is_own].max() > 0.01


def on_runners(algorithm, function):
    return algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=False)


def make_sleep_drop_weights(runner):
    """As it does on a GPU at level 2. On a CPU, vLLM ignores the call."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    def sleep(worker, level):
        runner.sleep_levels.append(level)
        if level == 2:
            worker.reset_weights()

    runner.sleep_levels, CPUWorker.sleep = [], sleep


def test_full_updates_reach_vllm_and_the_run_learns(model, tmp_path):
    settings = SETTINGS | {"colocate": True, "eval_dataset": LONG_ROWS, "evaluation_interval": 0}
    with running(model, **settings, lr=2e-3, rollout_dir=tmp_path) as algorithm:
        on_runners(algorithm, make_sleep_drop_weights)
        results = assert_follows_the_learner(algorithm, model, tmp_path)
        algorithm.evaluate()  # No update follows it, so the same weights are needed twice.
        results += train(algorithm, 17)
        assert on_runners(algorithm, lambda it: it.sleep_levels) == [[1] + [2] * 20]
        assert has_learned(results)
        assert all(result["rollout/logprob_gap"] < 1e-3 for result in results)

        # The next trial of a sweep keeps the engine, but not what it has learned.
        before, folder = models_of(algorithm), tmp_path / "next"
        reset(algorithm, model, **settings, lr=3e-3, rollout_dir=folder)
        assert_follows_the_learner(algorithm, model, folder)
        assert models_of(algorithm) == before


def test_updates_reach_the_experts_of_a_mixture(ray_cluster, tmp_path):
    sizes = {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 64}
    model = save_family("qwen3_moe", tmp_path / "model", **sizes, initializer_range=0.05)
    with running(model, **SETTINGS, reward=varied_scores, rollout_dir=tmp_path) as algorithm:
        assert_follows_the_learner(algorithm, model, tmp_path)
        assert_replies_survive_new_weights(algorithm, tmp_path)


def test_adapter_updates_reach_vllm_and_stop_strings_end_replies(model, tmp_path):
    stops = list("abcdefgh")
    options = {"lora_rank": 4, "reward": varied_scores, "stop_strings": stops}
    with running(model, **SETTINGS, **options, colocate=True, rollout_dir=tmp_path) as algorithm:
        on_runners(algorithm, make_sleep_drop_weights)
        assert_follows_the_learner(algorithm, model, tmp_path)
        assert on_runners(algorithm, lambda it: it.sleep_levels) == [[1, 1, 1]]
        assert_replies_survive_new_weights(algorithm, tmp_path)
    replies = [row["completion"] for row in rollouts_in(tmp_path) if "<" not in row["completion"]]
    assert any(reply[-1:] in stops for reply in replies)
    assert not any(stop in reply.removesuffix("ab")[:-1] for reply in replies for stop in stops)


@pytest.mark.parametrize("colocate", [True, False], ids=["IPC", "NCCL"])
def test_native_transfer_reaches_two_runners_over_stand_in_wires(
    model, ray_cluster, tmp_path, monkeypatch, colocate
):
    def lay_wires(actor):
        from rllib_llm.engines import vllm_sender

        vllm_sender.IPC_BUFFER_BYTES = 0  # It then takes several turns.
        wires.install(tmp_path)

    layout = {"num_learners": 2, "sharding": "fsdp", "colocate": True}
    layout = layout if colocate else {"num_learners": 1, "num_env_runners": 2}
    settings = SETTINGS | layout | learners_on_cpus(monkeypatch) | {"weight_transfer": "native"}
    with (
        second_node(ray_cluster, num_gpus=3),
        running(model, **settings, reward=varied_scores, rollout_dir=tmp_path) as algorithm,
    ):
        algorithm.learners.each(lay_wires)
        on_runners(algorithm, lay_wires)
        on_runners(algorithm, make_sleep_drop_weights)
        assert_follows_the_learner(algorithm, model, tmp_path)
        assert not algorithm.weights.current.chunks
        assert on_runners(algorithm, lambda it: it.sleep_levels) == [[1, 2, 2] * colocate] * 2
        if not colocate:
            assert_replies_survive_new_weights(
                algorithm, tmp_path, lambda learner: learner.weight_sender.send_weights()
            )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_gpu_vllm_sleeps_beside_a_bf16_learner_and_the_run_learns(model, ray_cluster):
    gpu_node = ray_cluster.add_node(num_cpus=4, num_gpus=1)
    try:
        with running(model, dataset=LONG_ROWS, lr=2e-3, num_learners=1, offload=True) as algorithm:
            results = train(algorithm, 20)
    finally:
        ray_cluster.remove_node(gpu_node)
    assert "vllm engine, prefix tree, cuda, bf16" in results[0]["setup"]
    assert has_learned(results)
    assert all(result["rollout/logprob_gap"] < 0.05 for result in results)


def test_an_agent_gets_its_stop_strings_and_narrowed_sampling_keeps_the_log_probs(model, tmp_path):
    def agent(row, base_url, api_key):
        ask, prompt = plain.asker(base_url, api_key), plain.user(row["prompt"])
        first = ask(prompt, stop=list("abcdefgh"))
        assert first["content"].count("<") or not {*first["content"]} & {*"abcdefgh"}
        return plain.score_of(ask(prompt, first, plain.user("more"))["content"])

    narrowed = {"temperature": 1.0, "top_k": 3, "min_p": 0.01, "repetition_penalty": 1.3}
    settings = SETTINGS | narrowed | {"agent": agent, "reward": None, "rollout_dir": tmp_path}
    with running(model, **settings) as algorithm:
        results = train(algorithm, 2)
    assert all(r["rollout/logprob_gap"] < 1e-3 and not r["rollout/env_failures"] for r in results)
    rows = rollouts_in(tmp_path)
    assert 2 * 32 < len(rows) < 4 * 32  # Only a stop string starts another sequence.
    firsts = {
        (r["group_id"], r["token_ids"][r["loss_mask"].index(True)])
        for r in rows
        if r["loss_mask"].index(True) < 200
    }
    assert len(firsts) <= 8 * 3
