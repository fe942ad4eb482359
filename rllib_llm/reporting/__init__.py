"""The console, hints and reports. Nothing here loads torch."""

from rllib_llm.reporting.profile import Column, Profile
from rllib_llm.reporting.profiles import LANGUAGE_MODEL, NEW_STACK, OLD_STACK

__all__ = ["LANGUAGE_MODEL", "NEW_STACK", "OLD_STACK", "Column", "Profile"]
