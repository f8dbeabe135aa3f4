"""What the readers of all formats share.

Start with source.py, the interface that each format implements. reading.py shares out the work and
imports the decoded batches, on the threads of read_ahead.py. oversized.py accounts for what is too
large for one thread's share of the budget.
"""
