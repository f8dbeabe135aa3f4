"""A table or a column from its parts, as they were unpickled."""

import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.table.batch_data import BatchData, with_shared_dictionaries
from spanmem.table.column import Column
from spanmem.table.layout import PhysicalLayout
from spanmem.table.table import Table


def rebuild(
    runtime: Runtime, described: pa.Schema | pa.Field, batches: list[BatchData]
) -> Table | Column:
    batches = [with_shared_dictionaries(runtime, batch) for batch in batches]
    if isinstance(described, pa.Field):
        return Column(runtime, described, batches)
    return Table._of(runtime, described, PhysicalLayout(described.types), batches)
