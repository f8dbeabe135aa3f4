"""Numba kernels that decode and encode the pages of Parquet's flat columns.

pyarrow takes two to three times as long over them. It still reads footers and writes schemas, and
whatever is unusual, damaged or too large is left to it.

Start with decoding.py, or with ../writer/flat_writer.py. They call chunk_reader.py and
chunk_writer.py through the records in interface.py.
"""
