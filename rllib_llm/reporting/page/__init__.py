"""The HTML report: one file that fetches nothing. Python gathers data, and `assets` draws it."""
