"""Keeps a model ready to sample for a whole session, except while its weights change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from rllib_llm.modeling.picture_features import FeatureCache
from rllib_llm.modeling.policy import Policy


class SamplingMode:
    """It may put copies in the place of weights, so new weights must be loaded outside it."""

    def __init__(
        self, policy: Policy, enter: Callable[[], AbstractContextManager[None]] | None = None
    ):
        self._policy = policy
        self._enter = enter or policy.sampling
        self._entered: ExitStack | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            with ExitStack() as self._entered:
                self._entered.enter_context(self._enter())
                yield
        finally:
            self._entered = None

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For a change of weights, which may reach the vision tower too."""
        if self._entered:
            self._entered.close()
        try:
            yield
        finally:
            self._policy.vision.features = FeatureCache()
            if self._entered:
                self._entered.enter_context(self._enter())
