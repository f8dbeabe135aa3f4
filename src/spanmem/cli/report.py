"""``spanmem report``"""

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
    findings = TraceAnalysis(trace.read(path))
    stem, suffix = os.path.splitext(path)
    beside = f"{path if suffix.lower() == '.html' else stem}.html"
    target = ProfileOutputFile(
        os.path.expanduser(output) if output else beside, "report", page.MARK
    )
    target.write([page.render(findings, printable(os.path.basename(path)))])
    verdict = diagnose(findings)
    for line in (*findings.warnings(), verdict.headline, verdict.evidence):
        click.echo(line)
    click.echo(f"The report is in {printable(target.path, 4096)}")
