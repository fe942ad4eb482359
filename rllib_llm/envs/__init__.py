"""Gymnasium environments for text."""
