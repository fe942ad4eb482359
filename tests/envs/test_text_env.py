import contextlib

import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from rllib_llm.envs import PromptEnv, TextEnv, ToolEnv
from rllib_llm.errors import UserError

ROWS = [{"prompt": f"Say {n} é中", "answer": n} for n in range(5)]


def add(a: int, b: int):
    return a + b


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make_env", [TextEnv, PromptEnv, lambda: PromptEnv(ROWS, "exact_match"), lambda: ToolEnv([add])]
)
def test_gymnasium_accepts_it(make_env):
    with contextlib.closing(make_env()) as env:
        check_env(env, skip_render_check=True)


@given(st.text())
def test_the_spaces_hold_any_text(text):
    message = {"role": "user", "content": text}
    assert text in TextEnv.action_space
    assert all(form in TextEnv.observation_space for form in (text, message, [message]))
    assert message not in TextEnv.action_space
    assert not any(form in TextEnv.observation_space for form in ([text], {"content": text}, None))


def test_alone_it_draws_a_row_by_the_seed_and_grades():
    with contextlib.closing(PromptEnv(ROWS, "exact_match")) as env:
        asked = [env.reset(seed=seed)[0][0]["content"] for seed in [*range(8), 0]]
        assert len(set(asked)) > 1 and asked[-1] == asked[0]
        assert env.step(asked[-1].split()[1])[1:4] == (1, True, False)
        assert env.step("wrong")[1] == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: PromptEnv([{"question": "q"}]), r"rows\[0\] has no prompt"),
        (lambda: PromptEnv(reward="exact_match"), "no rows"),
        (lambda: PromptEnv([{"prompt": "q"}], "exact_match"), "needs reference answers"),
        (lambda: PromptEnv(ROWS, "exact_match").step("1"), r"Call reset\(\)"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(UserError, match=message):
        misuse()
