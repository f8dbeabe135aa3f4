from types import SimpleNamespace

import pytest

import spanmem as sm
from spanmem.comm.control.communicator import Communicator


def test_a_rank_announces_only_the_failure_that_it_raises():
    """Or the caller would be sent to a rank that has no exception of its own to show."""
    wires = {(source, to): [] for source in range(3) for to in range(3)}

    def communicator(rank):
        return Communicator(rank, 3, SimpleNamespace(send=lambda to, m: wires[rank, to].append(m)))

    def deliver(source, to):
        for message in wires[source, to]:
            ranks[to]._on_message(source, message)

    ranks = [communicator(rank) for rank in range(3)]
    ranks[0].fail(KeyError("first"))
    deliver(0, 1)
    ranks[1].fail(KeyError("second"))
    deliver(1, 2)
    for comm in ranks[1:]:
        with pytest.raises(sm.RankFailed, match="rank 0 raised KeyError: 'first'"):
            comm.check()
