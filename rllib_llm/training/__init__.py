"""Advantages, losses and the update step."""
