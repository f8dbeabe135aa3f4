"""Writes tables as Parquet.

Start with folder.py, which writes and commits a whole folder. files.py encodes its files on several
threads, with flat_writer.py or else with pyarrow. encodings.py chooses each column's encoding, and
columns.py prepares or refuses the columns.
"""
