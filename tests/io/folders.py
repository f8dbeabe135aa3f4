"""Making and inspecting folders on any file system."""

import os

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return bytes(sink.getvalue())


def put(where, folder, files):
    """Write ``{path: bytes}`` under a folder of one of the file system fixtures."""
    for name, data in files.items():
        path = f"{folder}/{name}"
        if where.kind == "disk":
            where.system.create_dir(os.path.dirname(path))
        with where.system.open_output_stream(path, compression=None) as sink:
            sink.write(data)


def contents(where, folder):
    """Return the bytes of each file under a folder, by its path from there."""
    selector = pafs.FileSelector(folder, allow_not_found=True, recursive=True)
    found = {}
    for info in where.system.get_file_info(selector):
        if info.is_file:
            with where.system.open_input_file(info.path) as file:
                found[info.path.partition(folder + "/")[2]] = file.read()
    return found
