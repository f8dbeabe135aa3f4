"""Finds which files make up a table, and what their folders say about them.

Start with file_listing.py. It leaves out the files of unfinished writes (attempts.py), checks the
rest against their manifests (manifest.py, verification.py), and refuses Delta, Iceberg and Hudi
tables (table_formats.py). hive.py reads columns from ``name=value`` folders.
"""
