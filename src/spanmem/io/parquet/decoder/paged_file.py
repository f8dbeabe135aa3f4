"""A file that is open for the kernels, and the operator that decodes one batch of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from spanmem.io.filesystems.disk_reads import RangeReader
from spanmem.io.parquet.decoder import dictionaries
from spanmem.io.parquet.decoder.dictionaries import CodedColumn
from spanmem.io.parquet.decoder.leaves import LeafTable
from spanmem.io.parquet.decoder.loading import RangeLoader
from spanmem.io.parquet.decoder.measuring import DecodingLimits, MeasuredPages
from spanmem.io.parquet.decoder.output import BatchBuilder
from spanmem.io.parquet.metadata.footer import ParquetFooter
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.layout import Ints
from spanmem.table.record_batch import RecordBatch

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class PagedFile:
    """A file of ``size`` bytes, and the means that its read has."""

    runtime: Runtime
    loader: RangeLoader
    limits: DecodingLimits
    footer: ParquetFooter
    size: int
    reader: RangeReader

    def run(self, operation: Callable[[Work], _Result]) -> _Result:
        """Run an operator on the calling thread's own stream."""
        return run_operator(self.runtime, operation, self.loader.stream())

    def load(self, work: Work, starts: Ints, ends: Ints) -> Ints:
        """Read some ranges of the file into scratch space, and return their addresses."""
        return self.loader.load(work, self.reader, starts, ends)

    def decode(
        self, measure: Callable[[Work], MeasuredPages], leaves: LeafTable, rows: int
    ) -> RecordBatch:
        """Decode the kept ``rows`` of the pages that ``measure`` gives, or raise `TooLarge`."""

        def operation(work: Work) -> tuple[RecordBatch, dict[int, CodedColumn]]:
            pages = measure(work)
            coded = dictionaries.choose_coded_columns(work, pages, rows, self.limits)
            dictionaries.point_to_dictionaries(work, pages, coded)
            as_written = dictionaries.with_codes(leaves, coded)
            builder = BatchBuilder(work, pages, as_written, rows, self.limits.batch_bytes)
            return builder.build(), coded

        batch, coded = self.run(operation)
        return dictionaries.attach_dictionaries(batch, leaves, coded)
