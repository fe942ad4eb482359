"""Experiment files, and how they become Tune runs."""
