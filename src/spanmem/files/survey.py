"""The pass over text files that finds their types, and where they can be split.

A line's end may lie inside quotes, so each span first guesses where its records begin. A guess
stands only if the span before ended just there. Otherwise the span is surveyed again.
"""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.files import reading
from spanmem.files.agreement import on_all_ranks
from spanmem.files.systems import each
from spanmem.files.text import LONGEST_RECORD_BYTES, Fault, Grammar, Text
from spanmem.memory.buffer import Tier

COPIES = 8
"""Of a block, while it is parsed."""
_SPANS = 64
_LEAST_SPAN_BYTES = 64 << 10
_MOST_SPAN_BYTES = 16 << 20
_BLOCK_BYTES = 2 << 20
_GUESS_BYTES = 64 << 10
_GUESSES = 1000
_LINE_END = re.compile(rb"\r\n?|\n")


@dataclass(frozen=True)
class Span:
    """Whole records of a file, from byte ``start`` to ``end``, after ``line`` lines."""

    file: int
    start: int
    end: int
    line: int = 0
    rows: int | None = 0


@dataclass(frozen=True)
class _Task:
    """The records that begin before ``end``. Unless ``exact``, ``start`` may be inside one."""

    file: int
    start: int
    end: int | None
    exact: bool


@dataclass(frozen=True)
class _Result:
    span: Span
    lines: int = 0
    findings: Any = None
    fault: Fault | None = None


def survey(
    texts: Sequence[Text], grammars: Sequence[Grammar], ctx: Context | None, columns: int = 1
) -> tuple[list[Span], Any]:
    """The spans in order, and what the grammars found. With a ``ctx``, all its ranks call this."""
    total = sum(text.file.size for text in texts)
    least = _LEAST_SPAN_BYTES * max(columns // 8, 1)  # each column of each span has its cost
    step = min(max(total // _SPANS, least), _MOST_SPAN_BYTES)
    tasks = []
    for index, (text, grammar) in enumerate(zip(texts, grammars, strict=True)):
        cuts = range(grammar.start + step, text.file.size if text.splits else 0, step)
        for start, end in pairwise([grammar.start, *cuts, None]):
            tasks.append(_Task(index, start or 0, end, start == grammar.start))
    todo, results = dict(enumerate(tasks)), dict[int, _Result]()
    spans, findings, line = list[Span](), None, 0
    while todo:
        results |= _run(texts, grammars, todo, ctx)
        todo = {}
        for number in range(len(spans), len(tasks)):
            task, result = tasks[number], results[number]
            before = None if task.exact else results[number - 1]
            if before and before.span.end != result.span.start:
                if not before.fault:
                    todo[number] = replace(task, start=before.span.end, exact=True)
            elif number == len(spans):
                grammar = grammars[task.file]
                line = line if before else grammar.line
                try:
                    if result.fault:
                        raise result.fault
                    findings = grammar.merge(findings, result.findings)
                except Fault as fault:
                    raise fault.after(line).in_file(texts[task.file].file.label) from None
                spans.append(replace(result.span, line=line))
                line += result.lines
    return [span for span in spans if span.start < span.end], findings


def _run(
    texts: Sequence[Text], grammars: Sequence[Grammar], todo: dict[int, _Task], ctx: Context | None
) -> dict[int, _Result]:
    def one(block_bytes: int, number: int) -> tuple[int, _Result]:
        task = todo[number]
        return number, _examine(texts[task.file], grammars[task.file], task, block_bytes)

    def own_share() -> list[tuple[int, _Result]]:
        numbers, threads, block_bytes = list(todo), len(os.sched_getaffinity(0)), _BLOCK_BYTES
        with ExitStack() as held:
            if ctx:
                sizes = [(t.end or texts[t.file].file.size) - t.start for t in todo.values()]
                numbers = reading.share(numbers, [max(size, 0) for size in sizes], ctx)
                room = ctx._manager.working_bytes(Tier.HOST) // 4 // COPIES
                threads = max(min(ctx._manager.cores.count, room // _GUESS_BYTES), 1)
                block_bytes = min(room // threads, block_bytes)
                reserved = ctx.memory.reserve(threads * COPIES * block_bytes, "host")
                held.enter_context(closing(reserved))
            return each(partial(one, block_bytes), numbers, threads)

    if ctx is None or ctx.size == 1:
        return dict(own_share())
    return dict(pair for some in all_gather(on_all_ranks(ctx, own_share), ctx) for pair in some)


def _examine(text: Text, grammar: Grammar, task: _Task, block_bytes: int) -> _Result:
    start = task.start if task.exact else _guess(text, grammar, task.start)
    if start is None:
        return _Result(Span(task.file, -1, -2), fault=Fault(0, "no record begins here"))
    longest = LONGEST_RECORD_BYTES if task.exact else block_bytes
    end, lines, findings, counts = start, 0, None, []
    try:
        for block in text.blocks(grammar, start, task.end, block_bytes, longest):
            try:
                count, findings = grammar.examine(block, findings)
            except Fault as fault:
                raise fault.after(lines) from None
            end, lines = end + block.nbytes, lines + block.lines
            counts.append(count)
    except Fault as fault:
        # After a guess, a fault proves nothing.
        return _Result(Span(task.file, start if task.exact else -1, -2), fault=fault.after(0))
    rows = None if None in counts else sum(count or 0 for count in counts)
    return _Result(Span(task.file, start, end, 0, rows), lines, findings)


def _guess(text: Text, grammar: Grammar, near: int) -> int | None:
    """The first line from ``near`` on after which the text makes sense."""
    with text.open(near - 1) as stream:
        data = stream.read(_GUESS_BYTES)
    for line_end in islice(_LINE_END.finditer(data), _GUESSES):
        try:
            rest = data[line_end.end() :]
            grammar.cut(rest, len(rest), len(data) < _GUESS_BYTES)
        except Fault:
            continue
        return near - 1 + line_end.end()
    return None
