"""Writes tables as Parquet.

Start with folder.py, which writes and commits a whole folder, and files.py, which writes its files
on several threads. A file goes through kernel_writer.py: encoding/ makes its pages, compression/
stores them, and footer.py lists them. A small file, or one with other types, goes through
arrow_writer.py, for which columns.py prepares or refuses the columns.
"""
