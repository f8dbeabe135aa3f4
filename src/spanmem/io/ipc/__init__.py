"""Reads Arrow IPC files (Feather) and streams.

Start with reader.py. footer.py reads the schema, and checks that no batch is missing.
"""
