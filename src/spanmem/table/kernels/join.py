"""OLD FORM: this is now ops/join.py."""

from spanmem.table.ops.join import JoinHashTable as JoinHashTable
