"""A file that is open for the kernels, and the operator that decodes one batch of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from spanmem.io.filesystems.disk_reads import RangeReader
from spanmem.io.parquet.decoder import dictionaries
from spanmem.io.parquet.decoder.costs import DecodingLimits
from spanmem.io.parquet.decoder.dictionaries import CodedColumn, DictionaryRecoder
from spanmem.io.parquet.decoder.leaves import LeafTable
from spanmem.io.parquet.decoder.loading import RangeLoader
from spanmem.io.parquet.decoder.measuring import BatchPages, LoadedPages
from spanmem.io.parquet.decoder.output import BatchBuilder
from spanmem.io.parquet.decoder.page_listing import TooLarge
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
        self, load: Callable[[Work], LoadedPages], leaves: LeafTable, rows: int
    ) -> RecordBatch:
        """Decode the kept ``rows`` of the pages that ``load`` gives, or raise `TooLarge`."""

        def operation(work: Work) -> tuple[RecordBatch, dict[int, CodedColumn]]:
            loaded = load(work)
            pages = BatchPages(work, loaded, self.limits)
            is_tried = dictionaries.leaves_to_recode(loaded.ranges, rows, self.limits)
            recoder = DictionaryRecoder(work, pages, is_tried) if is_tried.any() else None
            pages.wait_for_totals()
            if pages.totals["expanded_bytes"].sum() > loaded.max_expanded_bytes:
                raise TooLarge
            coded = recoder.recode() if recoder else {}
            as_written = dictionaries.with_codes(leaves, coded)
            builder = BatchBuilder(work, pages, as_written, rows, self.limits.batch_bytes)
            return builder.build(), coded

        batch, coded = self.run(operation)
        return dictionaries.attach_dictionaries(batch, leaves, coded)
