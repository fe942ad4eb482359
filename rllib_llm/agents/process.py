"""Runs a user's agent in a process of its own, where one that hangs can be ended."""

import contextlib
import importlib.util
import inspect
import itertools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rllib_llm.agents.api import MODEL
from rllib_llm.agents.worker import Ending, allow_many_connections
from rllib_llm.child_process import ChildProcess
from rllib_llm.envs.tools import accepted_arguments
from rllib_llm.errors import ConfigError, EnvError
from rllib_llm.rewards.portable import Portable

ARGUMENTS = ("row", "base_url", "api_key", "model")
_START_LIMIT_S = 600.0


class Agent:
    """The `agent` setting, checked, in a form that can be sent to another process."""

    def __init__(self, given: Any):
        if importlib.util.find_spec("aiohttp") is None:
            raise ConfigError("agent needs an HTTP server. Run: pip install 'rllib-llm[agent]'")
        self.source = Portable(given)
        function = self.source.load()
        if not callable(function) or inspect.isclass(function):
            raise ConfigError(f"agent is {function!r}. Give a function, or file.py:function.")
        self.name: str = getattr(function, "__name__", type(function).__name__)
        offered = accepted_arguments(function, dict.fromkeys(ARGUMENTS))
        try:
            inspect.signature(function).bind(**offered)
        except TypeError as error:
            raise ConfigError(
                f"The agent {self.name} cannot be called: {error}. It is given, by name, those of "
                f"{', '.join(ARGUMENTS)} that it takes."
            ) from None
        self.takes = list(offered)


class AgentProcess:
    """Plays any number of episodes at once. It starts again whenever it has died or was ended."""

    def __init__(self, agent: Agent):
        from rllib_llm.agents.server import Endpoint  # It needs the extra.

        self.endpoint = Endpoint()
        self.notes: list[str] = []
        self._agent = agent
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._child: ChildProcess | None = None
        self._has_failed = False
        """Whether an episode of this batch has, in the present process."""
        self._child_of_key: dict[str, ChildProcess] = {}
        self._retired: dict[ChildProcess, ThreadPoolExecutor] = {}
        self._is_busy = False
        allow_many_connections()
        self._start()

    def play(self, row: dict[str, Any], key: str) -> Future[Ending]:
        offered = {"row": row, "base_url": self.endpoint.base_url, "api_key": key, "model": MODEL}
        if self._child is None or self._child.has_died:
            self._start()
        child = self._child_of_key[key] = self._ready_child()
        number, ending = next(self._numbers), Future[Ending]()
        with self._lock:
            self._playing[number] = ending
        arguments = {name: offered[name] for name in self._agent.takes}
        self._sender.submit(child.send, (number, arguments))
        if child.has_died:
            self._fail_all(child, self._playing)
        return ending

    def release(self, key: str, has_failed: bool) -> None:
        """For an episode that has ended or is given up."""
        self.endpoint.revoke(key)
        child = self._child_of_key.pop(key, None)
        self._has_failed |= has_failed and child is self._child
        self._end_retired()

    def retire_if_failed(self) -> None:
        """A stream has no batch's end, so the process is ended with its last episode instead."""
        if self._child and self._has_failed:
            self._retired[self._child] = self._sender
            self._child, self._has_failed = None, False
            self._end_retired()

    def end_leftovers(self) -> None:
        """For a batch's end. What a failed episode began can only be ended with the process."""
        child, has_failed, self._has_failed = self._child, self._has_failed, False
        if child and (self._playing or (has_failed and (self._is_busy or child.has_descendants))):
            self._kill()

    def close(self) -> None:
        self._kill()
        self._child_of_key.clear()
        self._end_retired()
        self.endpoint.close()

    def _end_retired(self) -> None:
        for child in [c for c in self._retired if c not in self._child_of_key.values()]:
            child.kill()
            self._retired.pop(child).shutdown(wait=False, cancel_futures=True)

    def _kill(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()
            self._sender.shutdown(wait=False, cancel_futures=True)

    def _start(self) -> None:
        self._kill()
        self._child, self._is_ready = ChildProcess("rllib_llm.agents.worker"), False
        self._playing: dict[int, Future[Ending]] = {}
        # Sending blocks for as long as an agent holds its interpreter's lock.
        self._sender = ThreadPoolExecutor(1, "agent")
        self._sender.submit(self._child.send, self._agent.source)

    def _ready_child(self) -> ChildProcess:
        """The agent's imports must not count against an episode's time."""
        child = self._child
        assert child is not None
        if not self._is_ready:
            try:
                problem = child.receive(_START_LIMIT_S)
            except (EOFError, OSError):
                problem = f"Its process did not start (exit code {child.kill()})."
            if problem:
                self._kill()
                raise EnvError(f"The agent {self._agent.name} cannot be loaded. {problem}")
            self._is_ready = True
            threading.Thread(target=self._collect, args=(child, self._playing), daemon=True).start()
        return child

    def _collect(self, child: ChildProcess, playing: dict[int, Future[Ending]]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, ending, is_busy = child.receive()
                if child is self._child:
                    self._is_busy = is_busy
                with self._lock:
                    if number in playing:
                        playing.pop(number).set_result(ending)
        self._fail_all(child, playing)

    def _fail_all(self, child: ChildProcess, playing: dict[int, Future[Ending]]) -> None:
        error = f"The agent's process died with exit code {child.kill()}."
        with self._lock:
            while playing:
                playing.popitem()[1].set_result(Ending(error=error))
