import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spanmem.io.opening import open_parquet
from spanmem.query.logical.nodes import Scan


@pytest.fixture
def scan(tmp_path):
    """Makes the scan of a file that has an integer column for each letter given."""

    def make(names):
        path = tmp_path / f"{names}.parquet"
        pq.write_table(pa.table({name: [1] for name in names}), path)
        return Scan(open_parquet(path))

    return make
