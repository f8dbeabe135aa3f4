"""Puts the sections together."""

from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from spanmem.config import format_size
from spanmem.profiling.report import memory, timing, traffic
from spanmem.profiling.report.analysis import TraceAnalysis
from spanmem.profiling.report.bottleneck import diagnose
from spanmem.profiling.report.formatting import counted, duration, listed, percent
from spanmem.profiling.report.markup import Child, tag

MARK = "<!doctype html>\n<!-- spanmem report -->\n"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(findings: TraceAnalysis, file_name: str) -> str:
    ranks, verdict = findings.ranks, diagnose(findings)
    title = listed(findings.jobs) or file_name
    devices = listed(list(dict.fromkeys(rank.gpu or "CPU" for rank in ranks)))
    hosts = counted(len({rank.host for rank in ranks}), "host")
    about = f"{counted(findings.trace.size, 'rank')} on {hosts} · {devices} · {file_name}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", content="width=device-width, initial-scale=1", name="viewport"),
        tag("title", f"{title} · spanmem report"),
        tag("style", files(__package__).joinpath("style.css").read_text("utf-8")),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("p.note", about),
        *(tag("p.warning", warning) for warning in findings.warnings()),
        tag(
            "section.verdict",
            tag("h2", verdict.headline),
            *(tag("p", words) for words in (verdict.evidence, verdict.advice) if words),
        ),
        _totals(findings),
        _section("Time by phase", timing.by_phase(findings)),
        _section("Skew", timing.by_rank(findings)),
        _section("Memory", memory.over_time(findings)),
        _section("Traffic", traffic.between_ranks(findings)),
        tag("footer.note", _on_the_trace(findings, file_name)),
    )
    return f"{MARK}{tostring(tag('html', head, body, lang='en'), 'unicode', 'html')}\n"


def _section(title: str, parts: list[Child]) -> Element:
    return tag("section", tag("h2", title), *parts, id=title.split()[0].lower())


def _totals(findings: TraceAnalysis) -> Element:
    count, shown = findings.count, {"in jobs": duration(findings.length)}
    if findings.trace.size > 1:
        shown["sent"] = format_size(count("sent_bytes"))
    if findings.on_gpu:
        shown["spilled to host"] = format_size(count("spilled_to_host_bytes"))
    shown["spilled to disk"] = format_size(count("spilled_to_disk_bytes"))
    if before := count("compressed_from_bytes"):
        shown["compressed"] = (
            f"{format_size(before)} to {format_size(count('compressed_to_bytes'))}"
        )
    if asked := count("cache_hits") + count("cache_misses"):
        shown["cache hits"] = percent(count("cache_hits"), asked)
    return tag("dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in shown.items()))


def _on_the_trace(findings: TraceAnalysis, file_name: str) -> str:
    words = f"For every thread's timeline, open {file_name} in Perfetto."
    if shortest := max(rank.shortest for rank in findings.ranks):
        words += f" It leaves out spans under {duration(shortest / 1e6)}, which this page counts."
    if error := max(rank.clock_error for rank in findings.ranks):
        words += f" The ranks' clocks agreed to within {duration(error / 1e6)} at the start."
    return words
