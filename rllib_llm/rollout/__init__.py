"""Runs episodes: generation engines and chat tokenisation."""
