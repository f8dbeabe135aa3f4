"""Runs translated queries on ranks.

ranks.py says where the ranks are, and jobs.py has what runs on them. batches.py, kept.py and
sinks.py are the callers' sides of the actions that do more than collect.
"""
