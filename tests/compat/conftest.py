import pytest

import spanmem as sm


@pytest.fixture
def wg(ctx):
    """Started in this process, as the only rank."""
    pytest.importorskip("torch")
    from spanmem.compat import wholegraph

    wholegraph.init(0, 1, 0, 1)
    yield wholegraph
    wholegraph.finalize()


@pytest.fixture
def on_two_ranks(pair):
    """Runs ``job(wg, comm)`` within a job of spanmem's, and gives each rank's result."""
    pytest.importorskip("torch")

    def started(ctx, job):
        from spanmem.compat import wholegraph

        wholegraph.init(ctx.rank, ctx.size, ctx.rank, ctx.size)
        try:
            result = job(wholegraph, wholegraph.get_global_communicator())
            sm.barrier()
            return result
        finally:
            wholegraph.finalize()

    return lambda job: pair.run(started, job)
