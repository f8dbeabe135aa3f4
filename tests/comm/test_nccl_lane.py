"""The NCCL lane between two ranks in one process, with stand-ins for NCCL and the GPU."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.lanes import nccl
from spanmem.comm.lanes.nccl_library import NcclOperation
from spanmem.comm.transfers.channel import ControlTransferChannel
from spanmem.config import Settings
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier


@pytest.fixture
def ranks(monkeypatch):
    """Each rank has a lane, its end of one transfer from rank 1 to rank 0, and a mock of NCCL."""
    made = []
    monkeypatch.setattr(nccl.nccl_library, "new_id", lambda: b"id")
    with ThreadPoolExecutor(1) as wire:

        def make(rank):
            def send(peer, message):
                wire.submit(made[peer].comm._on_message, rank, message)

            comm = Communicator(rank, 2, SimpleNamespace(send=send))
            channel = ControlTransferChannel(comm, 1 - rank, 7, is_sender=rank == 1)
            comm.handle("note", lambda peer, number, is_sender, note: channel.on_note(note))
            library = mock.Mock(is_busy=lambda: False)
            monkeypatch.setattr(nccl, "NcclCommunicator", lambda: library)
            lane = nccl.NcclLane(comm, mock.Mock(), Settings.resolve(), [0, 1], [1 - rank])
            return SimpleNamespace(comm=comm, channel=channel, library=library, lane=lane)

        made.extend(make(rank) for rank in (0, 1))
        yield made
        for rank in made:
            rank.lane.close()


def transfer(ranks):
    """Return whether the sender and the receiver each succeeded."""
    receiver, sender = ranks
    source = SimpleNamespace(copy=mock.Mock(MemoryBlock, address=0x100, nbytes=9, ready=None))
    target = mock.Mock(MemoryBlock, address=0x200, nbytes=9)
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(sender.lane.send, sender.channel, source, Tier.DEVICE)
        received = receiver.lane.receive(receiver.channel, target, Tier.DEVICE)
        return sent.result(), received


def test_ranks_join_at_the_first_transfer_and_issue_matching_operations(ranks):
    assert transfer(ranks) == (True, True)
    assert [rank.library.join.call_args.args[:3] for rank in ranks] == [
        (b"id", 0, 2),
        (b"id", 1, 2),
    ]
    assert [rank.library.queue.call_args.args[0] for rank in ranks] == [
        [NcclOperation(is_send=False, address=0x200, nbytes=9, peer=1)],
        [NcclOperation(is_send=True, address=0x100, nbytes=9, peer=0)],
    ]


def test_an_error_at_one_end_sends_both_to_the_next_lane(ranks, caplog):
    ranks[1].library.queue.side_effect = RuntimeError("planted")
    assert transfer(ranks) == (False, False)
    assert not ranks[0].lane.reaches(1) and not ranks[1].lane.reaches(0)
    ranks[1].library.abort.assert_called_once()
    assert "NCCL failed on rank 1 (planted)" in caplog.text
