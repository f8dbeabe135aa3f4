"""Scans of CSV and JSON Lines, which Polars parses a block of whole records at a time.

Our own readers infer other types, and have other rules for nulls and errors. So we only cut the
text, share it among the ranks, and keep it within the budget.
"""
