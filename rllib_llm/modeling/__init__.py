"""Causal language models, run over prefix trees."""
