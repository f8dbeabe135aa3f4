"""What a rank says when it cannot reach rank 0."""

import contextlib
import json
from unittest import mock

import pytest

from spanmem.comm.transports import tcp
from spanmem.comm.transports.authentication import new_secret
from spanmem.comm.transports.endpoint import Endpoint
from spanmem.config import Settings
from spanmem.errors import RankFailed
from spanmem.launch.rendezvous.sockets import SocketRendezvous

LOOPBACK = "127.0.0.1"
ALIKE = "are the secret and the TLS files alike"


@pytest.fixture
def ports():
    """One where a rank with another secret listens, and one where nothing does."""
    with contextlib.ExitStack() as stack:
        listener, deaf = (
            tcp.listen(LOOPBACK),
            stack.enter_context(tcp.new_socket(LOOPBACK, None, 5)),
        )
        deaf.bind((LOOPBACK, 0))
        stack.callback(Endpoint(listener, 2, new_secret(), 5).close)
        yield listener.getsockname()[1], deaf.getsockname()[1]


def complaint(*notices):
    """Time runs out once the store has shown each of these, or raised it."""
    rendezvous, left = SocketRendezvous(1, 2, Settings(startup_timeout=600)), list(notices)

    def read():
        if len(left) == 1:
            rendezvous._deadline = 0
        if isinstance(notice := left.pop(0), Exception):
            raise notice
        return json.dumps(notice)

    with pytest.raises(RankFailed) as caught:
        rendezvous.meet_across_hosts(mock.Mock(read=read))
    return str(caught.value)


def test_a_refused_secret_is_named_though_rank_0_then_stops_listening(ports):
    assert ALIKE in complaint(*([[LOOPBACK], port, "token"] for port in ports))


def test_a_refused_secret_is_named_though_another_address_is_out_of_reach(ports):
    assert ALIKE in complaint([[LOOPBACK, "127.0.0.2"], ports[0], "token"])


def test_a_refused_secret_is_named_though_the_store_then_goes_away(ports):
    gone = RankFailed(0, "did not open the store")
    assert ALIKE in complaint([[LOOPBACK], ports[0], "token"], gone)
    assert "did not open the store" in complaint(gone)


def test_an_earlier_jobs_refusal_is_forgotten(ports):
    said = complaint([[LOOPBACK], ports[0], "earlier"], [[LOOPBACK], ports[1], "token"])
    assert "Connection refused" in said and ALIKE not in said
