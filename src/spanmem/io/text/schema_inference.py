"""The first pass over text files, which observes their values and finds where they can be split.

A line's end may lie inside quotes, so each task first guesses where its records begin. A guess
stands only if the split before ended just there. Otherwise the task runs again from that place.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.io.filesystems.paths import map_on_threads
from spanmem.io.scan import reading
from spanmem.io.text.dialect import TextDialect, TextParseError
from spanmem.io.text.text_file import BLOCK_COPIES, MAX_RECORD_BYTES, TextFile
from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime

_TARGET_SPLITS = 64
_MIN_SPLIT_BYTES = 64 << 10
_MAX_SPLIT_BYTES = 16 << 20
_TASKS_PER_RANK = 128  # in one round
_BLOCK_BYTES = 1 << 20
_EFFICIENT_BYTES_PER_COLUMN = 1 << 10
_GUESS_BYTES = 64 << 10
_MAX_GUESSES = 1000
_LINE_END = re.compile(rb"\r\n?|\n")


@dataclass(frozen=True)
class TextSplit:
    """Whole records that can be read alone: ``rows`` of them, from byte ``start`` to ``end``.

    ``file`` is the file's index, and ``line`` is the number of its lines before ``start``.
    """

    file: int
    start: int
    end: int
    line: int
    rows: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class _SplitTask:
    """A request to read the records of a file that begin before ``end``, or all that are left.

    Unless ``exact``, ``start`` may lie inside a record.
    """

    file: int
    start: int
    end: int | None
    exact: bool


@dataclass(frozen=True)
class _SplitResult:
    """What a task found from byte ``start`` to ``end``, or the error at which it stopped.

    ``start`` is None if the task had to guess it and then failed, which proves nothing.
    """

    start: int | None
    end: int = 0
    rows: int = 0
    lines: int = 0
    observations: Any = None
    error: TextParseError | None = None


def observe_files(
    texts: Sequence[TextFile], dialects: Sequence[TextDialect], ctx: Context | None, columns: int
) -> tuple[list[TextSplit], Any]:
    """Read the files once. Return their splits in order, and the dialects' merged observations.

    All ranks of ``ctx`` call this, share the work, and get the same result. ``columns`` is about
    how many the files have. The observations are None if there are no records.
    """
    return _InferencePass(texts, dialects, ctx, columns).run()


@dataclass(frozen=True)
class _InferencePass:
    """One pass over some files, each with its dialect."""

    texts: Sequence[TextFile]
    dialects: Sequence[TextDialect]
    ctx: Context | None
    columns: int

    def run(self) -> tuple[list[TextSplit], Any]:
        splits = []
        observations = None
        line = 0
        for task, result in self._confirmed_results(self._plan_tasks()):
            assert result.start is not None
            dialect = self.dialects[task.file]
            if result.start == dialect.start:
                line = dialect.line
            try:
                if result.error:
                    raise result.error
                observations = self._merge(observations, task.file, result)
            except TextParseError as error:
                raise error.after(line).in_file(self.texts[task.file].file.label) from None
            if result.start < result.end:
                split = TextSplit(task.file, result.start, result.end, line=line, rows=result.rows)
                splits.append(split)
            line += result.lines
        return splits, observations

    def _plan_tasks(self) -> list[_SplitTask]:
        """Cut the files into tasks at even offsets, which need not lie between records."""
        total_bytes = sum(text.file.size for text in self.texts)
        # Each column of each split has its cost, so a wide table gets larger splits.
        min_bytes = _MIN_SPLIT_BYTES * max(self.columns // 8, 1)
        step = min(max(total_bytes // _TARGET_SPLITS, min_bytes), _MAX_SPLIT_BYTES)
        tasks = []
        for file, (text, dialect) in enumerate(zip(self.texts, self.dialects, strict=True)):
            cuts = range(dialect.start + step, text.file.size, step) if text.is_splittable else ()
            for start, end in zip([dialect.start, *cuts], [*cuts, None], strict=True):
                tasks.append(_SplitTask(file, start, end, exact=start == dialect.start))
        return tasks

    def _confirmed_results(
        self, tasks: list[_SplitTask]
    ) -> Iterator[tuple[_SplitTask, _SplitResult]]:
        """Yield each task's result in order, once it is known to begin where the one before ended.

        Tasks run in rounds, so that few results are held at once.
        """
        per_round = _TASKS_PER_RANK * (self.ctx.size if self.ctx else 1)
        results = dict[int, _SplitResult]()

        def guessed_wrong(number: int) -> bool:
            if tasks[number].exact:
                return False
            before = results[number - 1]
            return not before.error and before.end != results[number].start

        def corrected(number: int) -> _SplitTask:
            return replace(tasks[number], start=results[number - 1].end, exact=True)

        for first in range(0, len(tasks), per_round):
            stop = min(first + per_round, len(tasks))
            results |= self._run_round({number: tasks[number] for number in range(first, stop)})
            for number in range(first, stop):
                if guessed_wrong(number):
                    # The round's later wrong guesses run again too, to keep all ranks busy.
                    wrong = filter(guessed_wrong, range(number, stop))
                    results |= self._run_round({later: corrected(later) for later in wrong})
                results.pop(number - 1, None)
                yield tasks[number], results[number]

    def _run_round(self, tasks: dict[int, _SplitTask]) -> dict[int, _SplitResult]:
        """Share some tasks among the ranks, and return all their results by number."""
        ctx = self.ctx
        if ctx is None:
            return self._run_on_threads(tasks, _BLOCK_BYTES, len(os.sched_getaffinity(0)))
        if ctx.size == 1:
            return self._run_own_share(ctx, tasks)
        own_results = on_all_ranks(ctx, partial(self._run_own_share, ctx, tasks))
        results = {}
        for ranks_results in all_gather(own_results, ctx):
            results.update(ranks_results)
        return results

    def _run_own_share(self, ctx: Context, tasks: dict[int, _SplitTask]) -> dict[int, _SplitResult]:
        """Run this rank's share of the tasks, within a quarter of its host memory."""
        sizes = []
        for task in tasks.values():
            end = task.end or self.texts[task.file].file.size
            sizes.append(max(end - task.start, 0))
        own_tasks = dict(reading.share_of_rank(list(tasks.items()), sizes, ctx))

        all_blocks_bytes = ctx.runtime.working_bytes(Tier.HOST) // 4 // BLOCK_COPIES
        efficient_bytes = max(_GUESS_BYTES, self.columns * _EFFICIENT_BYTES_PER_COLUMN)
        affordable_threads = all_blocks_bytes // efficient_bytes
        threads = max(min(ctx.runtime.cores.count, len(own_tasks), affordable_threads), 1)
        block_bytes = min(all_blocks_bytes // threads, max(_BLOCK_BYTES, efficient_bytes))
        with closing(ctx.memory.reserve(threads * BLOCK_COPIES * block_bytes, "host")):
            return self._run_on_threads(own_tasks, block_bytes, threads)

    def _run_on_threads(
        self, tasks: dict[int, _SplitTask], block_bytes: int, threads: int
    ) -> dict[int, _SplitResult]:
        runtime = self.ctx.runtime if self.ctx else None
        run_task = partial(self._run_task, block_bytes=block_bytes, runtime=runtime)
        results = map_on_threads(run_task, list(tasks.values()), threads)
        return dict(zip(tasks, results, strict=True))

    def _run_task(
        self, task: _SplitTask, block_bytes: int, runtime: Runtime | None, observations: Any = None
    ) -> _SplitResult:
        """Read a task's records, and add them to ``observations``. An error is in the result."""
        text = self.texts[task.file]
        dialect = self.dialects[task.file]
        start = task.start if task.exact else _guess_record_start(text, dialect, task.start)
        if start is None:
            return _SplitResult(None, error=TextParseError(0, "no record begins here"))
        blocks = text.blocks(
            dialect,
            start=start,
            end=task.end,
            block_bytes=block_bytes,
            # After a wrong guess, all that follows may seem to be one long record.
            max_record_bytes=MAX_RECORD_BYTES if task.exact else block_bytes,
            runtime=runtime,
        )
        end = start
        lines = rows = 0
        try:
            with closing(blocks):
                for block in blocks:
                    try:
                        block_rows, observations = dialect.observe(block, observations)
                    except TextParseError as error:
                        raise error.after(lines) from None
                    end += block.nbytes
                    lines += block.lines
                    rows += block_rows
                    del block  # Free it before the next one is made.
        except TextParseError as error:
            # A copy has no traceback, which would keep the block alive.
            return _SplitResult(start if task.exact else None, error=error.after(0))
        return _SplitResult(start, end, rows=rows, lines=lines, observations=observations)

    def _merge(self, observations: Any, file: int, result: _SplitResult) -> Any:
        """Return the observations so far, with those of the next split added."""
        if observations is None or result.observations is None:
            return observations or result.observations
        try:
            return self.dialects[file].merge(observations, result.observations)
        except TextParseError as error:
            # Reading the split again, with what came before it, finds the very line.
            assert result.start is not None
            task = _SplitTask(file, result.start, result.end, exact=True)
            again = self._run_task(task, _GUESS_BYTES, None, observations)
            raise again.error or error from None


def _guess_record_start(text: TextFile, dialect: TextDialect, near: int) -> int | None:
    """Return the start of the first line, from the offset ``near`` on, at which the text parses."""
    offset = near - 1  # The line before may end just there.
    with text.open(offset) as stream:
        data = stream.read(_GUESS_BYTES)
    at_file_end = len(data) < _GUESS_BYTES
    for line_end in islice(_LINE_END.finditer(data), _MAX_GUESSES):
        rest = data[line_end.end() :]
        try:
            dialect.tokenize(rest, len(rest), at_file_end, _GUESS_BYTES // 2)
        except TextParseError:
            continue
        return offset + line_end.end()
    return None
