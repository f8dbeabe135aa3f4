"""OLD FORM: `BatchData` is now `RecordBatch`."""

from spanmem.table.record_batch import RecordBatch
from spanmem.table.record_batch import intern_dictionary as intern_dictionary

BatchData = RecordBatch
