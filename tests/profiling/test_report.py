"""The report's diagnosis, its checks of a trace, and its page in a browser."""

import json
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

import spanmem as sm
from spanmem.cli import group
from spanmem.profiling.records import SentBytes, SpanTotal
from spanmem.profiling.report import page
from spanmem.profiling.report.analysis import TraceAnalysis
from spanmem.profiling.report.bottleneck import diagnose
from tests.profiling import traces
from tests.profiling.browser import Browser
from tests.profiling.traces import MiB

SAMPLE = Path(__file__).parent / "trace-v1.json"
MARKUP = "</title></style></script><img src=x onerror=alert(1)>\"'&amp;<!--"
GPU = {"gpu": "A Card", "device_budget": 32 * MiB}


def report(*words):
    return CliRunner().invoke(group, ["report", *map(str, words)], catch_exceptions=False).output


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


def test_version_1_opens(tmp_path):
    said = report(shutil.copy(SAMPLE, tmp_path))
    assert "The likely bottleneck is skew, on rank 1." in said
    assert str(tmp_path / "trace-v1.html") in said
    found = traces.analysis(SAMPLE)
    assert found.jobs == ["lopsided"] and found.ranks[0].sent == [SentBytes(1, "direct", 6 * MiB)]
    assert max(sample.disk for sample in found.trace.memory_samples[1]) > 0


@pytest.mark.parametrize(
    ("shares", "fields", "headline", "evidence"),
    [
        ([{"read": 6, "job": 4}] * 2, {}, "is files", "60% of the time, 6 s a rank"),
        ([{"spill": 9, "job": 1}], {}, "is spilling to disk", "spilled to /spill"),
        ([{"spill": 9, "job": 1}], GPU, "is spilling to host", "left the device"),
        ([{"wait": 8, "store": 2}] * 4, {}, "is waiting", "“wait” (10 calls a rank)"),
        ([{"read": 3, "job": 3, "insert": 3}], {}, "No one thing", "33% of the time"),
        ([{"job": 0.001}], {}, "too little", "1 ms"),
        ([{"job": 2, "wait": 8}] * 3 + [{"job": 2, "write": 8}], {}, "skew, on rank 3", "to files"),
        ([{"job": 2}, {"job": 10}], {}, "skew, on rank 1", "the other for 2 s"),
        (
            [{"read": 7, "wait": 3}, {"read": 10}],
            {},
            "is files",
            "Skew, on rank 1, costs up to 15%",
        ),
        ([{"read": 1}, {"read": 10}], {"running": True}, "is files", "100%"),
    ],
)
def test_the_diagnosis_follows_from_the_data(shares, fields, headline, evidence):
    diagnosis = diagnose(TraceAnalysis(traces.made_up(shares, **fields)))
    assert headline in diagnosis.headline and evidence in diagnosis.evidence


def test_a_page_replaces_only_an_earlier_page(tmp_path):
    path = Path(shutil.copy(SAMPLE, tmp_path / "t.html"))
    report(path)
    report(path)
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "mine.html").write_text("kept")
    for taken in ("t.html", "link", "mine.html"):
        with pytest.raises(FileExistsError, match="is not a report of spanmem's"):
            report(path, "-o", tmp_path / taken)
    assert sorted(os.listdir(tmp_path)) == ["link", "mine.html", "t.html", "t.html.html"]
    assert path.read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda data: b"", "is not a trace of spanmem's"),
        (lambda data: b"PAR1\xff\x00", "is not a trace of spanmem's"),
        (lambda data: b'{"traceEvents": [], "otherData": {}}', "is not a trace of spanmem's"),
        (lambda data: b'{"a":' * 100_000, "is not a trace of spanmem's"),
        (lambda data: data[:-50], "is damaged or cut off"),
        (lambda data: data.replace(b'"size":2', b'"size":1'), "is damaged or cut off"),
        (lambda data: data.replace(b'"version":1', b'"version":2'), "version 2, .* upgrade"),
    ],
)
def test_other_files_give_a_short_error(change, error, tmp_path):
    (tmp_path / "t.json").write_bytes(change(SAMPLE.read_bytes()))
    with pytest.raises(sm.DamagedData, match=error):
        report(tmp_path / "t.json")
    assert os.listdir(tmp_path) == ["t.json"]


def test_any_one_wrong_value_gives_a_page_or_that_error(tmp_path):
    def places(value):
        if isinstance(value, dict | list):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                yield from [(value, key), *places(value[key])]

    whole, draw, pages = json.loads(SAMPLE.read_text()), random.Random(0), 0
    whole["traceEvents"] = [event for event in whole["traceEvents"] if event["ph"] == "C"][:3]
    for holder, key in draw.sample(list(places(whole)), 120):
        right = holder[key]
        holder[key] = draw.choice([None, 0, 0, -1, 1 << 62, 1e999, float("nan"), "", [], {}])
        (tmp_path / "t").write_text(json.dumps(whole))
        holder[key] = right
        try:
            pages += "<h1>" in page.render(traces.analysis(tmp_path / "t"), "t")
        except sm.DamagedData as error:
            assert "\n" not in str(error)
    assert 10 < pages < 110


@pytest.mark.slow
def test_names_and_paths_stay_text(browser, tmp_path, monkeypatch):
    odd, shown = MARKUP + "\udcff\0\u202e", MARKUP + r"\xff\x00\u202e"
    path = tmp_path / "<img src=x onerror=alert(1)>\"'\udcff.json"
    monkeypatch.setattr(threading.current_thread(), "name", odd)
    with (
        pytest.raises(ValueError),
        sm.init(device="cpu", profile=path) as ctx,
        ctx.runtime.recorder.span("read", odd),
    ):
        raise ValueError(odd)
    assert f"read: {shown}" in traces.names(path)[0]
    assert {span["thread"] for span in traces.spans(path)[0]} == {shown}
    totals = [SpanTotal(name, odd, 1, 1.0, 1.0) for name in ("job", "disk write", "disk read", odd)]
    fields = dict.fromkeys(["host", "gpu", "spill_dir"], odd) | {"sent": [SentBytes(0, odd, 1)]}
    everywhere = traces.made_up([{}] * 2, failures=[odd], totals=totals, **fields)

    browser.call("Page.setBypassCSP", enabled=True)  # the escaping must do by itself
    for each, times in (path, 2), (traces.save(everywhere, tmp_path / "all.json"), 13):
        report(each)
        browser.load(each.with_suffix(".html").as_uri())
        assert browser.evaluate("document.querySelectorAll('img, script, [onerror]').length") == 0
        assert browser.evaluate("document.body.textContent").count(shown) >= times
        assert len(browser.seen("Network.requestWillBeSent")) == 1
    assert browser.evaluate("document.title") == f"{shown} · spanmem report"
    browser.call("Page.setBypassCSP", enabled=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "width", "scheme"), [(1, 380, "light"), (4, 1100, "dark"), (64, 1100, "light")]
)
def test_the_page_is_whole_and_fits(browser, tmp_path, ranks, width, scheme):
    counts = {"compressed_from_bytes": 3 * MiB, "compressed_to_bytes": MiB} if ranks > 1 else {}
    shares = [{"job": 1, "insert": 3, "wait": 1}] * ranks
    report(traces.save(traces.made_up(shares, counts=counts, **GPU), tmp_path / "t.json"))
    browser.load((tmp_path / "t.html").as_uri(), width=width, scheme=scheme)

    def each(selector, what):
        return browser.evaluate(f"[...document.querySelectorAll('{selector}')].map(e => {what})")

    assert len(browser.seen("Network.requestWillBeSent")) == 1 and not each("script", "0")
    diagnosis = "The likely bottleneck is shuffling."
    assert each("h2", "e.innerText") == [diagnosis, "Time by phase", "Skew", "Memory", "Traffic"]
    assert each("html", "e.scrollWidth")[0] <= width
    red = int(each("body", "getComputedStyle(e).backgroundColor")[0][4:].split(",")[0])
    assert (red < 128) == (scheme == "dark")
    parts = each("#skew .bar .shuffle", "e.offsetWidth / e.parentNode.offsetWidth")
    assert parts == pytest.approx([0.6] * ranks, abs=0.02)
    boxes = each("path.most", "e.getBoundingClientRect().width")
    assert len(boxes) == 3 and min(boxes) > 0.8 * min(width, 960)
    assert len(each(".heat", "0")) == ranks * (ranks - 1)
    (text,) = each("body", "e.innerText")
    assert "the host's times, not the GPU's" in text
    assert (f"{3 * ranks} MiB to {ranks} MiB" in text) == bool(counts)
