import pickle

import gymnasium
import pytest

from rllib_llm.envs import PromptEnv, TextEnv
from rllib_llm.envs.factory import env_factory
from rllib_llm.errors import ConfigError
from tests.envs.helpers import call, open_session


class Echo(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(5)

    def __init__(self, word="default"):
        self.word = word

    def reset(self, *, seed=None, options=None):
        return self.word, {}

    def step(self, action):
        return action, 1, False, False, {}


class RLlibStyle(Echo):
    def __init__(self, config=None):
        super().__init__(config.pop("word"))


def shipped(env, env_config=None, tools=None):
    return pickle.loads(pickle.dumps(env_factory(env, env_config, tools, tool_timeout_s=5)))


@pytest.mark.parametrize(
    "env",
    [Echo, RLlibStyle, lambda c: Echo(c["word"]), lambda word: Echo(word), f"{__name__}:Echo"],
)
def test_the_config_reaches_every_episodes_env(env):
    make_env = shipped(env, {"word": "hi"})
    assert [make_env().word for _ in range(2)] == ["hi", "hi"]


def test_no_config_is_needed():
    assert shipped(Echo)().word == shipped(lambda: Echo())().word == "default"
    assert type(shipped(TextEnv)()) is TextEnv
    assert type(shipped(None)()) is PromptEnv


@pytest.mark.filterwarnings("error")
def test_a_gymnasium_id_works_where_it_is_not_registered_and_takes_free_text():
    gymnasium.register("Echo-v0", Echo, max_episode_steps=1)
    make_env = shipped("Echo-v0", {"word": "hi"})
    del gymnasium.registry["Echo-v0"]
    session = open_session(make_env)
    assert session.reset().messages[0]["content"] == "hi"
    step = session.step("more than five, é 中")
    assert (step.messages[0]["content"], step.truncated) == ("more than five, é 中", True)


def test_tools_may_be_references(tmp_path):
    (tmp_path / "my_tools.py").write_text("def double(n: int): return 2 * n")
    session = open_session(shipped(None, tools=f"{tmp_path / 'my_tools.py'}:double"))
    assert session.reset().tools[0]["function"]["name"] == "double"
    assert session.step(call("double", n=4)).messages[0]["content"] == "8"
    session.close()


@pytest.mark.parametrize(
    ("env", "env_config", "tools", "message"),
    [
        ("textarina", {}, None, "Did you mean 'textarena'"),
        ("no_such_module:Game-v0", {}, None, "No module named"),
        ("nowhere.py:Game", {}, None, "There is no file"),
        (Echo, {"wrod": 1}, None, "Did you mean 'word'"),
        (Echo(), {}, None, "Give the class"),
        (3, {}, None, "Give a class"),
        (Echo, {}, [call], "Both env and tools"),
        (None, {"word": 1}, None, "env is not"),
        (None, {}, ["calculator"], "file.py:name"),
    ],
)
def test_mistakes_show_when_the_factory_is_made(env, env_config, tools, message):
    with pytest.raises(ConfigError, match=message):
        env_factory(env, env_config, tools, tool_timeout_s=None)
