"""`Session` and `run`, which start ranks, here or on a Dask cluster, and call functions on them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeVar

from spanmem.launch.driver import ProgressCallback, SessionDriver, pickle_call, run_with_retries
from spanmem.launch.launchers.interface import LauncherFactory
from spanmem.launch.launchers.local import LocalLauncher
from spanmem.memory.reservation import refuse_pickling

_Result = TypeVar("_Result")


class Session:
    """Ranks that stay between calls of `run`: on this host, or on a Dask ``client``'s workers.

    ``ranks`` defaults to one a GPU, one on a CPU, or one a worker. ``device`` is "auto", "cuda" or
    "cpu". ``device_memory`` and ``host_memory`` are each rank's budgets: "8GiB", bytes, or a share
    such as 0.8. ``profile`` names a file for a trace of all its jobs, which is complete once the
    session has ended. docs/settings.md lists the rest. Bad settings raise before any process
    starts, and this returns once all ranks are ready. As a context manager it closes on leaving.
    """

    def __init__(
        self,
        *,
        ranks: int | None = None,
        device: str | None = None,
        device_memory: int | float | str | None = None,
        host_memory: int | float | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        client: Any = None,
        profile: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        settings |= {
            "ranks": ranks,
            "device": device,
            "device_memory": device_memory,
            "host_memory": host_memory,
            "spill_dir": spill_dir,
            "profile": profile,
        }
        self._driver = SessionDriver()
        self._driver.start(_launcher_factory(client, settings), settings)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._driver.launcher.size

    @property
    def device(self) -> str:
        """Either "cuda" or "cpu"."""
        return self._driver.device

    def run(
        self, job: Callable[..., _Result], *args: Any, kwargs: Mapping[str, Any] | None = None
    ) -> list[_Result]:
        """Call ``job(ctx, *args, **kwargs)`` on every rank, and give the results in rank order.

        If a rank raises, this waits for the others and raises a `RankFailed` that is also an
        instance of that exception's class; the session lives on. A rank that dies, freezes or is
        cut off, or Ctrl-C, ends the session.
        """
        return self._driver.run(pickle_call(job, args, kwargs), grace=None)

    def run_each(
        self,
        job: Callable[..., _Result],
        args_by_rank: Sequence[tuple[Any, ...]],
        on_progress: Callable[[Any], None] | None = None,
    ) -> list[_Result]:
        """Internal: do as `run`, but send each rank only its own arguments."""
        calls = [pickle_call(job, args, None) for args in args_by_rank]
        return self._driver.run(calls, grace=None, on_progress=on_progress)

    def close(self) -> None:
        """Stop the ranks. If another thread is in `run`, that raises."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


def run(
    job: Callable[..., _Result],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    retries: int = 0,
    client: Any = None,
    **settings: Any,
) -> list[_Result]:
    """Call ``job(ctx, *args, **kwargs)`` on fresh ranks, and give the results in rank order.

    Takes the settings of `Session`. It works in a notebook, and needs no ``__main__`` guard. Once a
    rank has failed, the others have five seconds to end. If it died, froze or was cut off, the job
    is run again from its start, up to ``retries`` times. Otherwise this raises as `Session.run`
    does. With ``profile``, it leaves a trace of the last attempt in that file, failed or not.
    """
    make_launcher = _launcher_factory(client, settings)
    return run_with_retries(make_launcher, pickle_call(job, args, kwargs), settings, retries)


def run_with_progress(
    on_progress: ProgressCallback,
    job: Callable[..., _Result],
    *args: Any,
    client: Any = None,
    prestarted: LocalLauncher | None = None,
    **settings: Any,
) -> list[_Result]:
    """Run a job as `run` does, and call ``on_progress`` here with whatever the ranks report.

    ``prestarted`` has processes that were made with these settings, to become the ranks.
    """
    make_launcher = _launcher_factory(client, settings, prestarted)
    call = pickle_call(job, args, None)
    return run_with_retries(make_launcher, call, settings, retries=0, on_progress=on_progress)


def _launcher_factory(
    client: Any, settings: dict[str, Any], prestarted: LocalLauncher | None = None
) -> LauncherFactory:
    if prestarted:
        return lambda chosen_settings: prestarted.start()
    if client is None:
        return lambda chosen_settings: LocalLauncher(chosen_settings).start()
    from spanmem.launch.launchers.dask import DaskLauncherFactory

    return DaskLauncherFactory(client, settings)
