"""Tune's loggers for TensorBoard and W&B, with a few replies added."""
