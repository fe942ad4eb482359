"""Gymnasium environments whose observations are chat messages and whose actions are replies."""

from rllib_llm.envs.prompt_env import PromptEnv
from rllib_llm.envs.text_env import TextEnv
from rllib_llm.envs.tool_env import ToolEnv

__all__ = ["PromptEnv", "TextEnv", "ToolEnv"]
