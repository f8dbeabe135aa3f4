"""How a rank's time is divided among its spans, and how a long trace is thinned."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from spanmem.profiling import trace
from spanmem.profiling.downsampling import downsample
from spanmem.profiling.records import MemorySample, ProfileUpdate
from spanmem.profiling.timeline import MAX_DETAILS, MAX_THREAD_NAMES, Timeline
from spanmem.profiling.trace_writer import TraceWriter, trace_file
from spanmem.stats import Recorder
from tests.profiling import traces

SECOND = 10**9


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def timeline(clock):
    timeline = Timeline(lambda: clock.now, max_spans=100)
    timeline.begin_job("job")
    return timeline


def test_a_moment_is_shared_by_the_spans_at_work_or_else_goes_to_the_jobs_thread(clock, timeline):
    with ThreadPoolExecutor(1) as other:

        def there(function, *args):
            return other.submit(function, *args).result()

        clock.now += 1 * SECOND  # the job's
        end_insert = timeline.begin("insert", "")
        clock.now += 2 * SECOND  # insert's
        end_send = there(timeline.begin, "send", "")
        clock.now += 8 * SECOND  # half each
        end_wait = timeline.begin("wait", "")
        clock.now += 16 * SECOND  # send's
        there(end_send)
        clock.now += 32 * SECOND  # the wait's
        end_wait()
        end_insert()
        there(timeline.begin, "idle", "")
        clock.now += 64 * SECOND  # the job's, since it is another thread that waits
        timeline.end_job()
        clock.now += 128 * SECOND  # nobody's
    _, unfinished, totals, _ = timeline.take()
    shares = {"job": 65, "insert": 6, "send": 20, "wait": 32, "idle": 0}
    assert {total.name: total.share for total in totals} == shares
    assert [total.seconds for total in totals] == [123, 58, 24, 48, 192]
    assert [totals[span.total].name for span in unfinished] == ["idle"]


def test_a_long_job_keeps_its_longest_spans_and_exact_totals(clock, timeline, tmp_path):
    lengths = random.Random(0).choices(range(1, 10_000), k=5000)
    writer = TraceWriter(trace_file(str(tmp_path / "t")), 1)
    for count, length in enumerate(lengths, start=1):
        end = timeline.begin("store", "gather")
        clock.now += length * 1000
        end()
        if count % 50 == 0:
            ended, unfinished, totals, threads = timeline.take()
            made = traces.made_up([{}], totals=totals, threads=threads, shortest=timeline.shortest)
            writer.add(ProfileUpdate(made.summaries[0], ended, unfinished, [], None))
    writer.close()
    kept = sorted(span["dur"] for span in traces.spans(tmp_path / "t")[0] if span["cat"] == "store")
    assert 40 < len(kept) <= 100 and kept == sorted(lengths)[-len(kept) :]
    total = trace.read(str(tmp_path / "t")).summaries[0].totals[1]
    assert total[2:] == pytest.approx((5000, sum(lengths) / 1e6, sum(lengths) / 1e6))


def test_ever_new_details_and_threads_take_bounded_room(timeline):
    def work(number):
        timeline.begin("wait", f"call {number}")()

    for number in range(MAX_DETAILS + 50):
        thread = threading.Thread(target=work, args=[number], name=f"thread {number}")
        thread.start()
        thread.join()
    _, _, totals, threads = timeline.take()
    assert (len(totals), len(threads)) == (MAX_DETAILS + 1, MAX_THREAD_NAMES + 1)
    assert sum(total.calls for total in totals if total.name == "wait") == MAX_DETAILS + 50


def test_downsampled_levels_keep_their_peaks_and_do_not_prolong_them():
    draw, memory_samples = random.Random(0).randrange, []
    for time in range(5000):
        memory_samples = downsample(
            [*memory_samples, MemorySample(time, 0, 0, draw(9), 9, 99 * (time == 1234))], 100
        )
    assert len(memory_samples) <= 100
    assert memory_samples == sorted(memory_samples)
    assert memory_samples[-1].time == 4999
    (peak,) = (place for place, sample in enumerate(memory_samples) if sample.disk == 99)
    assert 700 < memory_samples[peak].time <= 1234 <= memory_samples[peak + 1].time < 1800


def test_only_phases_count_in_the_statistics_watched_or_not(timeline):
    recorder = Recorder()
    for change in (recorder.watch, recorder.unwatch):
        change(timeline.begin)
        with pytest.raises(KeyError), recorder.phase("insert"), recorder.span("wait", "x"):
            raise KeyError
    assert list(recorder.snapshot().seconds) == ["insert"]
    ended, _, totals, _ = timeline.take()
    assert [totals[span.total].label for span in ended] == ["wait: x", "insert"]
