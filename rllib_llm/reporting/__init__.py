"""Turns results into what a person needs to read."""
