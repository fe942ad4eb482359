"""The HTML report: one file, with no scripts and no requests."""
