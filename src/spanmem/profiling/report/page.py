"""Renders the whole report, from its sections."""

from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from spanmem.config import format_size
from spanmem.profiling.report import memory, timing, traffic
from spanmem.profiling.report.analysis import TraceAnalysis
from spanmem.profiling.report.bottleneck import diagnose
from spanmem.profiling.report.formatting import counted, duration, listed, percent
from spanmem.profiling.report.markup import Child, tag

MARK = "<!doctype html>\n<!-- spanmem report -->\n"
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(analysis: TraceAnalysis, file_name: str) -> str:
    """Return the HTML of the report on the trace called ``file_name``."""
    ranks = analysis.ranks
    diagnosis = diagnose(analysis)
    title = listed(analysis.jobs) or file_name
    devices = listed(list(dict.fromkeys(rank.gpu or "CPU" for rank in ranks)))
    hosts = counted(len({rank.host for rank in ranks}), "host")
    about = f"{counted(analysis.trace.size, 'rank')} on {hosts} · {devices} · {file_name}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        tag("meta", content="width=device-width, initial-scale=1", name="viewport"),
        tag("title", f"{title} · spanmem report"),
        tag("style", files(__package__).joinpath("style.css").read_text("utf-8")),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("p.note", about),
        *(tag("p.warning", warning) for warning in analysis.warnings()),
        tag(
            "section.verdict",
            tag("h2", diagnosis.headline),
            *(tag("p", text) for text in (diagnosis.evidence, diagnosis.advice) if text),
        ),
        _key_figures(analysis),
        _section("Time by phase", timing.by_phase(analysis)),
        _section("Skew", timing.by_rank(analysis)),
        _section("Memory", memory.over_time(analysis)),
        _section("Traffic", traffic.between_ranks(analysis)),
        tag("footer.note", _footer_text(analysis, file_name)),
    )
    html = tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"{MARK}{html}\n"


def _section(title: str, parts: list[Child]) -> Element:
    return tag("section", tag("h2", title), *parts, id=title.split()[0].lower())


def _key_figures(analysis: TraceAnalysis) -> Element:
    count = analysis.count
    shown = {"in jobs": duration(analysis.length)}
    if analysis.trace.size > 1:
        shown["sent"] = format_size(count("sent_bytes"))
    if analysis.on_gpu:
        shown["spilled to host"] = format_size(count("spilled_to_host_bytes"))
    shown["spilled to disk"] = format_size(count("spilled_to_disk_bytes"))
    before = count("compressed_from_bytes")
    if before:
        after = count("compressed_to_bytes")
        shown["compressed"] = f"{format_size(before)} to {format_size(after)}"
    lookups = count("cache_hits") + count("cache_misses")
    if lookups:
        shown["cache hits"] = percent(count("cache_hits"), lookups)
    entries = [tag("div", tag("dt", name), tag("dd", value)) for name, value in shown.items()]
    return tag("dl", *entries)


def _footer_text(analysis: TraceAnalysis, file_name: str) -> str:
    text = f"For every thread's timeline, open {file_name} in Perfetto."
    shortest = max(rank.shortest for rank in analysis.ranks)
    if shortest:
        text += f" It leaves out spans under {duration(shortest / 1e6)}, which this page counts."
    error = max(rank.clock_error for rank in analysis.ranks)
    if error:
        text += f" The ranks' clocks agreed to within {duration(error / 1e6)} at the start."
    return text
