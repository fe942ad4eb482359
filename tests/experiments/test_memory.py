"""What `check` says of memory and disks, for models that have shapes but no weights."""

import re
import shutil
from types import SimpleNamespace

import pytest
import ray

from benchmarks.memory import SHAPES, TOLERANCE, footprint_of, trace, write_shape
from rllib_llm.cli.main import main
from rllib_llm.reporting.progress import ProgressWriter

SMALL = (256, 1024, 2, 8, 2, 8000, False)
ROWS = "[{prompt: '1+1', answer: '2'}]"


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Checks a bundled experiment on a model of a real one's shape, on a disk of a given size."""

    def run(name, size, *flags, free_tib=100, **settings):
        free = SimpleNamespace(free=free_tib * 2**40)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
        model = write_shape(tmp_path / size, SHAPES[size])
        settings |= {"model_id": model, "dataset": ROWS, "eval_dataset": ROWS}
        assignments = [f"--set={key}={value}" for key, value in settings.items()]
        code = main(["check", name, *assignments, *flags])
        return code, " ".join("".join(capsys.readouterr()).split())

    monkeypatch.setattr("rllib_llm.experiments.inspection._rewards", lambda *_: ())
    return run


def figure(pattern, output):
    return float(re.search(pattern.replace("#", r"([\d,.]*\d)"), output)[1].replace(",", ""))


@pytest.mark.parametrize("name", ["gpu_single", "gpu_node"])
def test_the_estimate_is_near_a_traced_update(tmp_path, name):
    model = write_shape(tmp_path, SMALL)
    case = f"{name} model_id={model} max_tokens_per_micro_batch=3000"
    footprint = footprint_of(case, tmp_path, device="500MB")
    traced = trace(footprint)
    assert traced.peak > 1.5 * traced.state
    assert footprint.learner.peak == pytest.approx(traced.peak, rel=TOLERANCE / 3)


def test_the_long_recipe_fits_32_gpus_of_80_gb(check):
    code, output = check("dapo_long", "32B", "--device=80GB")
    assert code == 0 and "warning" not in output
    assert "and 32 GPUs" in output and "512 prompts x 16" in output and "28,672 for a" in output
    # Each GPU has 2 of the 8 key heads, of 128 numbers in bf16, in 64 layers.
    per_sequence = 2 * 2 * 128 * 2 * 64 * figure("sequences of #", output) / 2**30
    held = figure("cache # ", output) / per_sequence
    assert figure("holds # sequences", output) == pytest.approx(held, abs=1) and held > 8


def test_what_it_says_to_change_makes_the_learner_fit(check):
    arguments = "gpu_node", "7B", "--device=32GB"
    long = {"max_response_tokens": 30_000, "activation_checkpointing": "false"}
    code, output = check(*arguments, **long, tensor_parallel_size=2)
    changes = dict(re.findall(r"(\w+): (\w+)", re.search("problem.*? With (.*?) it", output)[1]))
    assert code == 1 and [*changes] == ["activation_checkpointing", "sequence_parallel_size"]
    code, after = check(*arguments, **long | changes, tensor_parallel_size=2)
    assert code == 0 and figure("Memory about #", after) == figure("it needs about #", output)


def test_it_knows_when_a_run_will_turn_on_checkpointing(check):
    code, output = check("gpu_single", "1.5B", max_response_tokens=20_000)
    assert code == 0 and "activation_checkpointing is turned on" in output
    assert "turned on" not in check("gpu_single", "1.5B")[1]


def test_it_knows_the_keys_that_save_memory(check):
    billions = 1.5437e9 / 2**30
    gpu = "gsm8k_grpo", "1.5B", "--gpu"
    assert figure("optimiser #", check(*gpu, optimizer="adamw_8bit")[1]) == round(2 * billions, 1)
    output = check(*gpu, offload=True)[1]
    assert "optimiser" not in output and figure("offloaded #", output) == round(8 * billions, 1)
    assert figure("weights #", check(*gpu, lora_rank=1, quantization="nf4")[1]) == 1.2


def test_a_vllm_without_room_for_one_request_is_a_problem(check):
    code, output = check("gpu_node", "14B", "--device=L40S", max_response_tokens=30_000)
    assert code == 1 and re.search("vLLM would not start.* Try tensor_parallel_size: 2", output)


def test_a_host_too_small_to_load_whole_models_is_a_problem(check):
    settings = {"sharding": "ddp", "lora_rank": 8}
    code, output = check("gpu_node", "7B", "--host-memory=200GB", **settings)
    assert code == 1 and re.search("The host has 186.3 GiB. Try sharding: fsdp", output)
    assert check("gpu_node", "7B", "--host-memory=200GB", lora_rank=8)[0] == 0


def test_it_warns_of_rollout_files_and_of_a_vllm_wider_than_a_node(check):
    output = check("dapo_long", "1.5B", "--gpus-per-node=2", free_tib=0.5)[1]
    assert "rollout_keep_ratio" not in output and "Lower tensor_parallel_size" in output
    code, output = check("dapo_long", "1.5B", free_tib=0.5, rollout_keep_ratio=1)
    assert code == 0 and "Lower rollout_keep_ratio" in output


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--device=H10O", "Did you mean 'H100'"),
        ("--device=80", "such as 80GB"),
        ("--device=0GB", "such as 80GB"),
        ("--host-memory=lots", "a size such as"),
        ("--gpus-per-node=0", "at least 1"),
    ],
)
def test_a_machine_that_makes_no_sense_is_refused(capsys, flag, words):
    assert main(["check", "gpu_node", flag]) == 2
    assert words in capsys.readouterr().err


def test_a_trial_that_ray_kills_for_memory_is_explained(
    ray_cluster, experiment, tmp_path, monkeypatch, capsys
):
    def end_as_tune_does(*args, storage_path, name, **kwargs):
        ProgressWriter(f"{storage_path}/{name}/trial_00000").update("updating", 0, 1)
        killed = ray.exceptions.OutOfMemoryError("Ray has killed it.")
        raise RuntimeError(f"Caught unexpected exception: {killed}") from killed

    monkeypatch.setattr("ray.tune.run", end_as_tune_does)
    assert main(["train", experiment(), "--output", str(tmp_path / "runs")]) == 1
    assert "during the update. Try activation_checkpointing: true" in capsys.readouterr().err
