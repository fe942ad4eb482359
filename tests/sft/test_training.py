"""SFT as an algorithm, and under the command line."""

import json
from pathlib import Path

import pytest
import yaml
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from torch.testing import assert_close

from rllib_llm import SFT, CuratedReporter, GRPOConfig, curate
from rllib_llm.cli.main import main
from rllib_llm.errors import ConfigError
from rllib_llm.experiments.files import load_experiments
from rllib_llm.experiments.prepared import prepare
from rllib_llm.modeling.policy import Policy
from tests.algorithms.helpers import running, tensors_of, train
from tests.experiments.helpers import lines_of
from tests.sft.helpers import sft_config, turns

ROWS = [{"prompt": f"task {n}", "completion": "xyz", "data_source": "ab"[n % 2]} for n in range(10)]
SETTINGS = {"global_train_batch_size": 4, "lr": 1e-2, "eval_dataset": ROWS}


def test_it_learns_resumes_exactly_and_its_export_is_the_next_run_s_model(tiny_model, tmp_path):
    rows = [*ROWS, {"prompt": "unanswered", "completion": ""}]
    algorithm = sft_config(tiny_model, rows, evaluation_interval=2, **SETTINGS).build_algo()
    assert algorithm.env_runner_group is None
    train(algorithm, 3)
    checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
    results = train(algorithm, 17)
    resumed = Algorithm.from_checkpoint(checkpoint)
    again = train(resumed, 17)
    assert_close(tensors_of(resumed), tensors_of(algorithm), atol=0, rtol=0)
    for key in ("actor/loss", "evaluation/loss", "evaluation/initial_loss", "epochs"):
        assert [result[key] for result in again] == [result[key] for result in results]

    last = results[-1]
    assert last["num_prompts_lifetime"] == 80 and last["evaluation/num_rows"] == 10
    assert any(result["rollout/dropped_prompts"] for result in results)
    by_source = [last[f"evaluation/source/{name}/loss"] for name in "ab"]
    assert last["evaluation/loss"] == pytest.approx(sum(by_source) / 2)
    shown = curate(last, 2)
    assert list(shown)[:2] == ["actor/loss", "evaluation/loss"]
    assert not [key for key in last if "score" in key or "tied" in key or "entropy" in key]

    model = algorithm.export_pretrained(tmp_path / "model")
    held_out = {"eval_dataset": [{"prompt": "task 3", "answer": "xyz"}], "max_response_tokens": 8}
    with running(model, eval_reward="exact_match", **held_out) as grpo:
        assert grpo.evaluate()["evaluation/score/mean"] == 1


@pytest.mark.parametrize("budget", [None, 60])
def test_a_shared_system_prompt_is_computed_once(tiny_model, budget, monkeypatch):
    passes, forward = [], Policy.forward

    def counted(policy, batch, *args):
        passes.append(batch.num_tokens)
        return forward(policy, batch, *args)

    settings = {"system_prompt": "s" * 200, "max_tokens_per_micro_batch": budget}
    algorithm = sft_config(tiny_model, ROWS, global_train_batch_size=10, **settings).build_algo()
    monkeypatch.setattr(Policy, "forward", counted)
    result = algorithm.train()
    assert 200 < sum(passes) < 200 + 10 * 12 and (len(passes) > 2) == bool(budget)
    assert result["perf/tree_saved_ratio"] > 0.85


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *{"reward": "exact_match", "generations_per_prompt": 4, "kl_coeff": 0.1}.items(),
        *{"num_env_runners": 1, "engine": "vllm", "curriculum": "difficulty"}.items(),
        *{"num_epochs": 3, "temperature": 0.5, "num_cpus_per_env_runner": 2}.items(),
    ],
)
def test_a_key_that_only_rl_reads_is_refused(tiny_model, key, value):
    with pytest.raises(ConfigError, match=f"{key} would be ignored"):
        sft_config(tiny_model, ROWS, **{key: value}).validate()


def test_a_key_that_only_sft_reads_is_refused_elsewhere(tiny_model):
    with pytest.raises(ConfigError, match="min_episode_score chooses the episodes that SFT"):
        GRPOConfig().policy(tiny_model).task(dataset=ROWS, min_episode_score=1).validate()


@pytest.fixture
def write(tmp_path, tiny_model):
    """Writes a file whose first experiment is SFT, and any further ones."""
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))

    def write(config=None, then=None, **keys):
        rows = dict.fromkeys(("dataset", "eval_dataset"), "rows.jsonl")
        own = {"model_id": tiny_model, **SETTINGS, **rows, **(config or {})}
        content = {"first": {"run": "SFT", "config": own, **keys}, **(then or {})}
        (tmp_path / "sft.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return str(tmp_path / "sft.yaml")

    return write


def then_grpo(**config):
    own = {"dataset": "rows.jsonl", "eval_dataset": "rows.jsonl", "answer_key": "completion"}
    own |= {"reward": "exact_match", "max_response_tokens": 6, "num_unique_prompts_per_iter": 1}
    body = {"run": "GRPO", "start_from": "first", "stop": {"training_iteration": 1}}
    return {"second": body | {"config": own | config}}


def test_by_default_it_makes_one_pass_and_the_lowest_loss_is_best(write):
    def spec_of(*args, **keys):
        spec = prepare(*load_experiments(write(*args, **keys))).experiment.spec
        return spec.stop, spec.metric, spec.mode

    assert spec_of() == ({"epochs": 1}, "evaluation/loss", "min")
    assert spec_of({"eval_dataset": None}, num_samples=2)[1:] == ("actor/loss", "min")
    assert spec_of(metric="perf/throughput")[2] == spec_of(mode="max")[2] == "max"


def test_check_shows_what_is_trained_on(write, tmp_path, capsys):
    file = write({"dataset": [{"messages": turns("q", "1", "r", "2")}], "num_learners": 2})
    assert main(["check", file, "--sample", "2", "--gpu", "--output", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "SFT samples nothing, so --sample" in shown and "vLLM " not in shown
    assert "dataset row 1, of which 4 tokens are trained on" in shown
    assert "  trained '1<|end|>'\n  context '\\n<|start|>u\\nr<|end|>" in shown


@pytest.mark.slow
def test_one_experiment_starts_from_the_export_of_another(write, ray_cluster, tmp_path, capsys):
    file, runs = write(then=then_grpo(), stop={"epochs": 8}), tmp_path / "runs"
    assert main(["train", file, "--output", str(runs)]) == 0
    shown = capsys.readouterr().out.partition("GRPO on")[0]
    assert "eval loss" in shown and "Minimise evaluation/loss" in shown
    assert not [word for word in ("reward", "tied", "hint:") if word in shown]
    first, second = (runs / name / "trial_00000" for name in ("first", "second"))
    assert lines_of(first / "result.json")[-1]["evaluation/iteration"] == 20
    [result] = lines_of(second / "result.json")
    assert result["config"]["model_id"] == str(first / "model")
    assert result["evaluation/initial_score/mean"] == 1

    assert main(["train", file, "--output", str(runs), "--resume"]) == 0
    assert capsys.readouterr().out.count("met its stop criterion") == 2
    assert main(["eval", str(first)]) == 2
    assert "An SFT run has no task" in capsys.readouterr().err
    rows = "[{prompt: task 3, answer: xyz}]"
    assert main(["eval", str(first), "--dataset", rows, "--reward", "exact_match"]) == 0
    assert "Score 1.000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"then": {"second": {"run": "GRPO", "start_from": "frist"}}}, "Did you mean 'first'?"),
        ({"then": then_grpo(model_id="other")}, "Remove its model_id"),
        ({"then": then_grpo(), "num_samples": 2}, "which is not one trial"),
        ({"then": then_grpo(), "config": {"export_at_end": False}}, "exports no model"),
        ({"show_replies": 2}, "SFT samples no replies"),
    ],
)
def test_an_experiment_that_cannot_work_is_refused_before_any_runs(write, keys, error, capsys):
    runs = Path(file := write(**keys)).with_name("runs")
    assert main(["train", file, "--output", str(runs)]) == 2
    assert error in capsys.readouterr().err and not runs.exists()


@pytest.mark.slow
@pytest.mark.thorough
def test_tune_knows_it_and_reuses_its_learner(tiny_model, ray_cluster, tmp_path, capsys):
    config = sft_config(tiny_model, ROWS, evaluation_interval=3, **SETTINGS)
    space = config.to_dict() | {"lr": tune.grid_search([0.0, 1e-2, 1e-9])}
    options = {"storage_path": str(tmp_path), "reuse_actors": True, "max_concurrent_trials": 1}
    stop, callbacks = {"training_iteration": 3}, [CuratedReporter()]
    trials = tune.run(SFT.__name__, config=space, stop=stop, callbacks=callbacks, **options).trials
    assert len({trial.last_result["pid"] for trial in trials}) == 1
    assert len({trial.last_result["evaluation/initial_loss"] for trial in trials}) == 1
    assert "Best     trial 1: lr=0.01" in capsys.readouterr().out
