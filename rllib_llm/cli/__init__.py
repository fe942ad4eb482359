"""The rllib-llm command line, one module per command."""
