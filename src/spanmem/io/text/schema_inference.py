"""The pass over text files that finds their types, and where they can be split.

A line's end may lie inside quotes, so each span first guesses where its records begin. A guess
stands only if the span before ended just there. Otherwise the span is surveyed again.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.io.filesystems.paths import each
from spanmem.io.scan import reading
from spanmem.io.text.text_file import (
    BLOCK_COPIES,
    LONGEST_RECORD_BYTES,
    TextDialect,
    TextFile,
    TextParseError,
)
from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime

_SPANS = 64
_TASKS_PER_RANK = 128
_LEAST_SPAN_BYTES = 64 << 10
_MOST_SPAN_BYTES = 16 << 20
_BLOCK_BYTES = 1 << 20
_GOOD_BYTES_PER_COLUMN = 1 << 10
_GUESS_BYTES = 64 << 10
_GUESSES = 1000
_LINE_END = re.compile(rb"\r\n?|\n")


@dataclass(frozen=True)
class TextSplit:
    """Whole records of a file, from byte ``start`` to ``end``, after ``line`` lines."""

    file: int
    start: int
    end: int
    line: int = 0
    rows: int = 0


@dataclass(frozen=True)
class _SplitTask:
    """The records that begin before ``end``. Unless ``exact``, ``start`` may be inside one."""

    file: int
    start: int
    end: int | None
    exact: bool


@dataclass(frozen=True)
class _SplitResult:
    span: TextSplit
    lines: int = 0
    findings: Any = None
    fault: TextParseError | None = None


def survey(
    texts: Sequence[TextFile], grammars: Sequence[TextDialect], ctx: Context | None, columns: int
) -> tuple[list[TextSplit], Any]:
    """Return the spans in order, and what the grammars found. All ranks of ``ctx`` call this.

    ``columns`` is about how many the files have.
    """
    tasks = _plan(texts, grammars, columns)
    spans, findings, line = list[TextSplit](), None, 0
    for task, result in _results(texts, grammars, tasks, ctx, columns):
        text, grammar = texts[task.file], grammars[task.file]
        if result.span.start == grammar.start:
            line = grammar.line
        try:
            if result.fault:
                raise result.fault
            findings = _merge(text, grammar, findings, result)
        except TextParseError as fault:
            raise fault.after(line).in_file(text.file.label) from None
        if result.span.start < result.span.end:
            spans.append(replace(result.span, line=line))
        line += result.lines
    return spans, findings


def _plan(
    texts: Sequence[TextFile], grammars: Sequence[TextDialect], columns: int
) -> list[_SplitTask]:
    total = sum(text.file.size for text in texts)
    least = _LEAST_SPAN_BYTES * max(columns // 8, 1)  # each column of each span has its cost
    step = min(max(total // _SPANS, least), _MOST_SPAN_BYTES)
    tasks = []
    for index, (text, grammar) in enumerate(zip(texts, grammars, strict=True)):
        cuts = range(grammar.start + step, text.file.size if text.splits else 0, step)
        for start, end in pairwise([grammar.start, *cuts, None]):
            tasks.append(_SplitTask(index, start or 0, end, start == grammar.start))
    return tasks


def _results(
    texts: Sequence[TextFile],
    grammars: Sequence[TextDialect],
    tasks: list[_SplitTask],
    ctx: Context | None,
    columns: int,
) -> Iterator[tuple[_SplitTask, _SplitResult]]:
    """Yield each task's result in order, once it is known to begin where the one before ended.

    Tasks run in rounds, so that few results are held at once.
    """
    per_round = _TASKS_PER_RANK * (ctx.size if ctx else 1)
    results = dict[int, _SplitResult]()

    def wrong_guesses(numbers: range) -> dict[int, _SplitTask]:
        again = {}
        for number in numbers:
            if tasks[number].exact:
                continue
            before = results[number - 1]
            if not before.fault and before.span.end != results[number].span.start:
                again[number] = replace(tasks[number], start=before.span.end, exact=True)
        return again

    for first in range(0, len(tasks), per_round):
        last = min(first + per_round, len(tasks))
        todo = {number: tasks[number] for number in range(first, last)}
        results |= _run(texts, grammars, todo, ctx, columns)
        for number in range(first, last):
            if wrong_guesses(range(number, number + 1)):
                results |= _run(texts, grammars, wrong_guesses(range(number, last)), ctx, columns)
            results.pop(number - 1, None)
            yield tasks[number], results[number]


def _merge(text: TextFile, grammar: TextDialect, findings: Any, result: _SplitResult) -> Any:
    if findings is None or result.findings is None:
        return findings or result.findings
    try:
        return grammar.merge(findings, result.findings)
    except TextParseError as fault:
        # Reading the span again, with what came before it, finds the very line.
        task = _SplitTask(result.span.file, result.span.start, result.span.end, exact=True)
        raise _examine(text, grammar, task, _GUESS_BYTES, None, findings).fault or fault from None


def _run(
    texts: Sequence[TextFile],
    grammars: Sequence[TextDialect],
    todo: dict[int, _SplitTask],
    ctx: Context | None,
    columns: int,
) -> dict[int, _SplitResult]:
    runtime = ctx.runtime if ctx else None

    def one(block_bytes: int, number: int) -> tuple[int, _SplitResult]:
        task = todo[number]
        return number, _examine(texts[task.file], grammars[task.file], task, block_bytes, runtime)

    def own_share() -> list[tuple[int, _SplitResult]]:
        numbers = list(todo)
        if ctx is None:
            return each(partial(one, _BLOCK_BYTES), numbers, len(os.sched_getaffinity(0)))
        sizes = [(task.end or texts[task.file].file.size) - task.start for task in todo.values()]
        numbers = reading.share_of_rank(numbers, [max(size, 0) for size in sizes], ctx)
        room = ctx.runtime.working_bytes(Tier.HOST) // 4 // BLOCK_COPIES
        good_bytes = max(_GUESS_BYTES, columns * _GOOD_BYTES_PER_COLUMN)
        threads = max(min(ctx.runtime.cores.count, len(numbers), room // good_bytes), 1)
        block_bytes = min(room // threads, max(_BLOCK_BYTES, good_bytes))
        with closing(ctx.memory.reserve(threads * BLOCK_COPIES * block_bytes, "host")):
            return each(partial(one, block_bytes), numbers, threads)

    if ctx is None or ctx.size == 1:
        return dict(own_share())
    return dict(pair for some in all_gather(on_all_ranks(ctx, own_share), ctx) for pair in some)


def _examine(
    text: TextFile,
    grammar: TextDialect,
    task: _SplitTask,
    block_bytes: int,
    runtime: Runtime | None,
    findings: Any = None,
) -> _SplitResult:
    start = task.start if task.exact else _guess(text, grammar, task.start)
    if start is None:
        return _SplitResult(
            TextSplit(task.file, -1, -2), fault=TextParseError(0, "no record begins here")
        )
    longest = LONGEST_RECORD_BYTES if task.exact else block_bytes
    end, lines, rows = start, 0, 0
    try:
        for block in text.blocks(grammar, start, task.end, block_bytes, longest, runtime):
            try:
                count, findings = grammar.examine(block, findings)
            except TextParseError as fault:
                raise fault.after(lines) from None
            end, lines = end + block.nbytes, lines + block.lines
            rows += count
            del block
    except TextParseError as fault:
        # After a guess, a fault proves nothing.
        return _SplitResult(
            TextSplit(task.file, start if task.exact else -1, -2), fault=fault.after(0)
        )
    return _SplitResult(TextSplit(task.file, start, end, 0, rows), lines, findings)


def _guess(text: TextFile, grammar: TextDialect, near: int) -> int | None:
    """Return the start of the first line from ``near`` on at which the text parses."""
    with text.open(near - 1) as stream:
        data = stream.read(_GUESS_BYTES)
    for line_end in islice(_LINE_END.finditer(data), _GUESSES):
        try:
            rest = data[line_end.end() :]
            grammar.cut(rest, len(rest), len(data) < _GUESS_BYTES, _GUESS_BYTES // 2)
        except TextParseError:
            continue
        return near - 1 + line_end.end()
    return None
