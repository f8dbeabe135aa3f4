"""What the two ranks of a lane's case run: ``LANE RAW SETTINGS``, or ``ucx SCHEDULER {}``."""

import asyncio
import json
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import spanmem as sm
from benchmarks.measure import agree
from spanmem.comm import hosts
from spanmem.comm.transports.tcp import Tls
from spanmem.config import Settings

NBYTES = 1 << 30
_REPEATS = 7
Move = Callable[[], Any]


def _message(ctx: sm.Context, nbytes: int) -> Any:
    if ctx.device == "cpu":
        return np.random.default_rng(ctx.rank).random(nbytes // 8)
    import cupy

    return cupy.random.default_rng(ctx.rank).random(nbytes // 8)


def _time(
    ctx: sm.Context, message: Any, lane: str, *raw: tuple[Move, Move], count: int = 1
) -> list[float]:
    """Ours and then the raw library's, taken in turn. A time runs from the sender's call until the
    receiver has the bytes, by the clock that they share.
    """
    wanted = sm.broadcast(float(message[::4099].sum()))

    def once(send: Move, receive: Move) -> float:
        sm.barrier()
        start, found = time.monotonic(), (receive if ctx.rank else send)()
        if ctx.device == "cuda":
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
        (start, _), (_, end) = sm.all_gather((start, time.monotonic()))
        if ctx.rank:
            agree(float(found[::4099].sum()), wanted)
        return float(end - start)

    def send() -> None:
        others = [sm.send_async(message, to=1) for _ in range(count - 1)]
        sm.send(message, to=1)
        for other in others:
            other.result()

    ways = [(send, lambda: [sm.recv(source=0) for _ in range(count)][-1]), *raw]
    runs = [[once(*way) for way in ways] for _ in range(1 + _REPEATS)]
    agree(list(ctx.stats().sent_bytes_by_lane), [] if ctx.rank else [lane])
    return list(np.median(runs[1:], axis=0).tolist())


def in_flight(ctx: sm.Context, nbytes: int, count: int) -> float:
    return _time(ctx, _message(ctx, 8 if ctx.rank else nbytes), "mapped", count=count)[0]


# Each raw library receives into memory that it has used before, unless it cannot.


def _mpi(ctx: sm.Context, message: Any, settings: Settings) -> tuple[Move, Move]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return lambda: world.Send(message, 1), lambda: world.Recv(message, 0) or message


def _nccl(ctx: sm.Context, message: Any, settings: Settings) -> tuple[Move, Move]:
    from cupy.cuda import nccl

    comm = nccl.NcclCommunicator(2, sm.broadcast(nccl.get_unique_id()), ctx.rank)
    arguments = message.data.ptr, message.nbytes, nccl.NCCL_UINT8, 1 - ctx.rank, 0
    return lambda: comm.send(*arguments), lambda: comm.recv(*arguments) or message


def _copies(ctx: sm.Context, message: Any, settings: Settings) -> tuple[Move, Move]:
    """What a ring cannot do without, on one core."""
    cell, found = np.ones(1 << 19), message.copy()
    source = np.random.default_rng(0).random(len(message))

    def receive() -> Any:
        for start in range(0, len(source), len(cell)):
            cell[:] = source[start : start + len(cell)]
            found[start : start + len(cell)] = cell
        return found

    return lambda: None, receive


def _socket(ctx: sm.Context, message: Any, settings: Settings) -> tuple[Move, Move]:
    with socket.create_server((hosts.addresses()[0], 0)) as listener:
        place = sm.broadcast(listener.getsockname())
        line = socket.create_connection(place) if ctx.rank else listener.accept()[0]
    if tls := Tls.of(settings):
        side = tls.calling if ctx.rank else tls.listening
        line = side.wrap_socket(line, server_side=not ctx.rank)

    def receive() -> Any:
        rest = memoryview(message).cast("B")
        while rest:
            rest = rest[line.recv_into(rest, len(rest), 0 if tls else socket.MSG_WAITALL) :]
        return message

    return lambda: line.sendall(memoryview(message).cast("B")), receive


def _dask(
    ctx: sm.Context, message: Any, settings: Settings, scheme: str = "tcp", loop: Any = None
) -> tuple[Move, Move]:
    from distributed.comm import connect, listen
    from distributed.protocol import to_serialize

    own_loop, comms = asyncio.new_event_loop(), asyncio.Queue[Any]()

    def run(step: Callable[[], Any]) -> Any:
        async def wrapped() -> Any:
            return await step()

        if loop:
            return asyncio.run_coroutine_threadsafe(wrapped(), loop).result()
        return own_loop.run_until_complete(wrapped())

    async def send() -> None:
        await comm.write(to_serialize(message))
        await comm.read()

    async def receive() -> Any:
        found = await comm.read()
        await comm.write(None)
        return found

    listener = run(lambda: listen(f"{scheme}://{hosts.addresses()[0]}", comms.put))
    address = sm.broadcast(listener.contact_address)
    comm = run(lambda: connect(address) if ctx.rank else comms.get())
    return lambda: run(send), lambda: run(receive)


def _on_a_worker(ctx: sm.Context) -> list[float]:
    from distributed import Worker

    (worker,), message = Worker._instances, _message(ctx, NBYTES)
    moves = _dask(ctx, message, Settings(), "ucx", worker.loop.asyncio_loop)
    return _time(ctx, message, "ucx", moves)


def main(lane: str, raw: str, given: str) -> None:
    if lane == "ucx":
        from distributed import Client

        with Client(raw) as client:
            print("seconds", *sm.run(_on_a_worker, client=client)[0])
        return
    settings = {"device": "cpu", "device_memory": "8GiB", "host_memory": "8GiB"} | json.loads(given)
    with sm.init(**settings) as ctx:
        message = _message(ctx, NBYTES)
        moves = globals()[f"_{raw}"](ctx, message, Settings.resolve(**settings))
        seconds = _time(ctx, message, lane, moves)
        if ctx.rank == 0:
            print("seconds", *seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
