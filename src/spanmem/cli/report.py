"""``spanmem report`` turns a trace into an HTML page."""

import os

import click


@click.command("report")
@click.argument("path", metavar="FILE")
@click.option("-o", "--output", metavar="PAGE", help="Default: FILE, with .html as its suffix.")
def command(path: str, output: str | None) -> None:
    """Make a trace from --profile or profile= into one HTML page, and name the bottleneck.

    The page needs no network and no other file. It replaces an earlier report, and nothing else.
    """
    from spanmem.profiling import trace
    from spanmem.profiling.output_file import ProfileOutputFile
    from spanmem.profiling.records import printable
    from spanmem.profiling.report import page
    from spanmem.profiling.report.analysis import TraceAnalysis
    from spanmem.profiling.report.bottleneck import diagnose

    path = os.path.expanduser(path)
    analysis = TraceAnalysis(trace.read(path))
    page_path = os.path.expanduser(output) if output else _default_page_path(path)
    page_file = ProfileOutputFile(page_path, "report", page.MARK)
    page_file.write([page.render(analysis, printable(os.path.basename(path)))])
    bottleneck = diagnose(analysis)
    for line in (*analysis.warnings(), bottleneck.headline, bottleneck.evidence):
        click.echo(line)
    click.echo(f"The report is in {printable(page_file.path, 4096)}")


def _default_page_path(trace_path: str) -> str:
    """Return a path beside the trace that ends in .html, and is never the trace's own."""
    stem, suffix = os.path.splitext(trace_path)
    return f"{trace_path}.html" if suffix.lower() == ".html" else f"{stem}.html"
