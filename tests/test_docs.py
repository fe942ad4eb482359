"""The manual against the code: its snippets run, and its names exist."""

import inspect
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import rllib_llm
from rllib_llm import GRPO, GRPOConfig, TextPPOConfig
from rllib_llm.cli.main import make_parser
from rllib_llm.config.settings import SETTINGS
from rllib_llm.experiments.files import load_experiments
from rllib_llm.experiments.prepared import prepare
from rllib_llm.experiments.spec import EXPERIMENT_KEYS
from rllib_llm.experiments.yaml_text import parse_yaml
from tests.algorithms.helpers import ROWS, running
from tests.experiments.helpers import start
from tools import config_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())


def snippets(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(blocks(page, language))
    ]


@pytest.mark.parametrize("code", snippets("python"))
def test_python_runs(code, ray_cluster, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    exec(code.replace(MODEL, tiny_model).replace("orders-model", tiny_model), names)
    if isinstance(config := names.get("config"), GRPOConfig) and not config.model_id:
        keys = "advantage", "policy_loss", "learner_class", "learner_config_dict"
        with running(tiny_model, **{key: getattr(config, key) for key in keys}) as algorithm:
            assert algorithm.train()["actor/grad_norm"] > 0


@pytest.mark.parametrize("text", snippets("yaml"))
def test_yaml_is_an_experiment_or_a_part_of_one(text, tmp_path):
    if "run:" in text:
        (tmp_path / "file.yaml").write_text(text)
        assert prepare(*load_experiments(str(tmp_path / "file.yaml"))).variants
    else:
        assert parse_yaml(text, "snippet").keys() <= {*SETTINGS, *EXPERIMENT_KEYS}


@pytest.mark.slow
@pytest.mark.thorough
def test_the_tutorial_leads_to_a_model_that_transformers_loads(tiny_model, tmp_path):
    for text in blocks(TUTORIAL, "(?:python|yaml)"):
        name = text.partition("\n")[0].removeprefix("# ")
        text = text.replace(MODEL, tiny_model).replace("iteration: 20", "iteration: 2")
        (tmp_path / name).write_text(text)
    subprocess.run([sys.executable, "make_data.py"], cwd=tmp_path, check=True)
    for command in re.findall("(?m)^rllib-llm (.*)", "".join(blocks(TUTORIAL, "sh"))):
        process = start(*shlex.split(command), cwd=tmp_path)
        output = process.communicate()
        assert process.returncode == 0, (command, *output)
    subprocess.run([sys.executable, "use.py"], cwd=tmp_path, check=True)


def test_the_readme_links_to_every_page():
    text = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text] == []


def test_the_pages_that_the_source_names_exist():
    files = [*ROOT.glob("rllib_llm/**/*.py"), *ROOT.glob("tune_configs/*.yaml")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_iteration_that_the_manual_walks_through_is_the_real_one():
    (shown,) = blocks(ROOT / "docs/architecture.md", "py")
    body = inspect.getsource(GRPO.training_step).partition("\n")[2]
    assert shown == textwrap.dedent(body)


def test_commands_parse():
    text = "\n".join(snippet.values[0] for snippet in snippets("sh")).replace("\\\n", "")
    commands = re.findall("(?m)^rllib-llm (.*)", text)
    assert len(commands) > 10
    for command in commands:
        arguments = make_parser().parse_args(shlex.split(command, comments=True))
        keys = {
            assignment.split("=")[0].split(".")[0] for assignment in vars(arguments).get("set", ())
        }
        assert keys <= {*SETTINGS, *EXPERIMENT_KEYS}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("(?m)^#+ (.*)", target.read_text().lower())
            slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in slugs, path


def test_every_config_key_and_experiment_key_is_described():
    assert config_reference.PAGE.read_text() == config_reference.current_page(), "run make format"
    text = (ROOT / "docs/experiments.md").read_text()
    assert [key for key in EXPERIMENT_KEYS if f"`{key}`" not in text] == []
    ours = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/migrating.md").read_text())
    assert ours and set(re.findall(r"\w+", " ".join(ours))) <= SETTINGS.keys()


def metric_patterns():
    """One for each key in the manual's tables of metrics, and in its list of totals."""
    text = (ROOT / "docs/metrics.md").read_text().partition("## Files of a trial")[0]
    names = re.findall(r"`(\w+/[\w/*]+|\w+_lifetime)`", text)
    placeholders = {"*": "(max|mean|min)", "NAME": ".+", "_K": r"_\d+"}
    return [re.sub(r"\*|NAME|_K", lambda match: placeholders[match[0]], name) for name in names]


def test_the_manual_describes_every_metric_and_no_other(tiny_model):
    sources = [{**row, "data_source": "ab"[number % 2]} for number, row in enumerate(ROWS)]
    settings = {"kl_coeff": 0.1, "eval_dataset": sources, "curriculum": "difficulty"}
    with running(tiny_model, TextPPOConfig, **settings) as algorithm:
        result = algorithm.train()
    with running(tiny_model, advantage="distillation", teacher_model_id=tiny_model) as algorithm:
        result |= algorithm.train()
    replies = [{**row, "completion": "yes"} for row in sources]
    config = rllib_llm.SFTConfig().policy(tiny_model).task(dataset=replies, eval_dataset=replies)
    algorithm = config.training(global_train_batch_size=2).build_algo()
    result |= algorithm.train()
    algorithm.stop()
    rllibs = ("timers/", "fault_tolerance/", "env_runner_group/")
    ours = [key for key in result if re.search("/|_lifetime", key) and not key.startswith(rllibs)]
    patterns, known = metric_patterns(), "|".join(metric_patterns())
    assert [key for key in [*ours, "actor/made_up"] if not re.fullmatch(known, key)] == [
        "actor/made_up"
    ]
    assert [each for each in patterns if not any(re.fullmatch(each, key) for key in ours)] == []
