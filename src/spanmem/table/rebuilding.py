"""A table or a column from its parts, as they were unpickled."""

import pyarrow as pa

from spanmem.memory.manager import Manager
from spanmem.table.batch import Batch, with_shared_dictionaries
from spanmem.table.column import Column
from spanmem.table.form import Form
from spanmem.table.table import Table


def rebuilt(
    memory: Manager, described: pa.Schema | pa.Field, batches: list[Batch]
) -> Table | Column:
    batches = [with_shared_dictionaries(memory, batch) for batch in batches]
    if isinstance(described, pa.Field):
        return Column(memory, described, batches)
    return Table._of(memory, described, Form(described.types), batches)
