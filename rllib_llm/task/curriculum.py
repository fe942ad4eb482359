"""Makes the curriculum that a config names, and holds it to its protocol."""

import inspect
import json
import numbers
import random
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.data.prompts import PromptSet
from rllib_llm.errors import ConfigError, UserError, did_you_mean, excerpt, traceback_of
from rllib_llm.task.curriculum_difficulty import Difficulty
from rllib_llm.trajectory import Group
from rllib_llm.user_code import is_reference, load_object

CURRICULA = {"difficulty": Difficulty}
_METHODS = {
    "choose": ("proposed", "allowed", "pending", "rng"),
    "observe": ("groups",),
    "get_state": (),
    "set_state": ("state",),
}


class CheckedCurriculum:
    """A curriculum whose every mistake is a `ConfigError` that names it."""

    def __init__(self, rows: PromptSet, config: ResolvedConfig):
        kind, arguments = _class_of(config), config.curriculum_config or {}
        self.name: str = kind.__name__
        self._check_arguments(kind, arguments)
        self._curriculum = self._call("__init__", lambda: kind(rows, **arguments))
        for method, parameters in _METHODS.items():
            if not _takes(getattr(self._curriculum, method, None), parameters):
                raise ConfigError(
                    f"The curriculum {self.name} needs the method "
                    f"{method}({', '.join(('self', *parameters))}). See docs/curricula.md."
                )
        self._has_observed = False

    def rehearse(self, proposed: int, allowed: range) -> None:
        """Finds before training what would fail at the first draw, or at a resume."""
        state = self.get_state()
        self.choose(proposed, allowed, (), random.Random(0))
        self._restore_and_compare(state)

    def choose(
        self, proposed: int, allowed: range, pending: Collection[int], rng: random.Random
    ) -> int:
        index = self._call("choose", self._curriculum.choose, proposed, allowed, pending, rng)
        is_index = isinstance(index, numbers.Integral) and not isinstance(index, bool)
        if not is_index or int(index) not in allowed:
            raise ConfigError(
                f"The curriculum's {self.name}.choose returned {reprlib.repr(index)}, but must "
                f"return the index of a row in `allowed`, which was {allowed}."
            )
        return int(index)

    def observe(self, groups: Sequence[Group]) -> None:
        self._call("observe", self._curriculum.observe, list(groups))
        if not self._has_observed:  # An empty state hides most faults, and a checkpoint is far off.
            self._has_observed = True
            self._restore_and_compare(self.get_state())

    def get_state(self) -> Any:
        """A copy, as it will come back from a checkpoint."""
        state = self._call("get_state", self._curriculum.get_state)
        try:
            copy = json.loads(json.dumps(state))
            _refuse_other_keys(state)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"The curriculum's {self.name}.get_state returned what JSON cannot hold: "
                f"{excerpt(error)}. Use numbers, text, lists, and dicts whose keys are text."
            ) from None
        return copy

    def set_state(self, state: Any) -> None:
        self._call("set_state", self._curriculum.set_state, json.loads(json.dumps(state)))

    def _restore_and_compare(self, state: Any) -> None:
        self.set_state(state)
        if json.dumps(self.get_state(), sort_keys=True) != json.dumps(state, sort_keys=True):
            raise ConfigError(
                f"The curriculum's {self.name}.set_state does not restore what get_state "
                "returned, so a resumed run would differ. Restore all of it, in the same order."
            )

    def _check_arguments(self, kind: type, arguments: Mapping[str, Any]) -> None:
        signature = inspect.signature(kind)
        try:
            signature.bind("rows", **arguments)
        except TypeError as error:
            known = list(signature.parameters)[1:]
            hint = "".join(did_you_mean(str(key), known) for key in arguments if key not in known)
            raise ConfigError(
                f"The curriculum is made as {self.name}(rows, **curriculum_config), which fails: "
                f"{error}.{hint} It takes {', '.join(signature.parameters) or 'nothing'}."
            ) from None

    def _call(self, name: str, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except UserError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The curriculum's {self.name}.{name} failed:\n{traceback_of(error)}"
            ) from error


def _class_of(config: ResolvedConfig) -> type:
    given = config.curriculum
    found = load_object(given) if is_reference(given) else given
    kind = CURRICULA.get(found) if isinstance(found, str) else found
    if not isinstance(kind, type):
        hint = did_you_mean(given, CURRICULA) if isinstance(given, str) else ""
        raise ConfigError(
            f"curriculum is {reprlib.repr(given)}, but must be null, difficulty, a class, or "
            f"file.py:Class.{hint} Its arguments go in curriculum_config."
        )
    if kind is Difficulty and config.generations_per_prompt == 1:
        raise ConfigError(
            "A group of one always ties. For curriculum difficulty, raise generations_per_prompt."
        )
    if kind is Difficulty and config.advantage == "distillation":
        raise ConfigError(
            "advantage distillation learns from groups that tie too. Remove curriculum."
        )
    return kind


def _takes(method: Any, arguments: Sequence[str]) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    return True


def _refuse_other_keys(value: Any) -> None:
    """JSON would turn them into text without a word, and no look-up would find them again."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not text")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _refuse_other_keys(item)
