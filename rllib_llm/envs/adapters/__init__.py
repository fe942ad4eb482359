"""Other libraries' tasks as text envs. Each needs an extra, and is imported only when named."""

import importlib
from types import ModuleType

from rllib_llm.errors import ConfigError

ADAPTERS = {
    "reasoning_gym": f"{__name__}.reasoning_gym:ReasoningGymEnv",
    "textarena": f"{__name__}.textarena:TextArenaEnv",
}


def import_extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        extra = package.replace("_", "-")
        raise ConfigError(
            f"The env {package} needs a package that is missing ({error}). "
            f"Run: pip install 'rllib-llm[{extra}]'"
        ) from None
