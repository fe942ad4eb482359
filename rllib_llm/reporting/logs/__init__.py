"""Reads finished or running experiments, and other frameworks' logs, from files."""
