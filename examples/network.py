"""A network of actors that scales readings by their overall mean, and finds each sensor's peak.

No row can be scaled until all have been seen, so a buffered fan-out keeps them meanwhile.

    source ─ fan_out ┬ mean ─────┐ (metadata)
                     └────────── scale ─ peaks
"""

import numpy as np

import spanmem as sm
from spanmem import streaming

SENSORS = 4


async def source(ctx, sink):
    for batch in range(ctx.rank, 40, ctx.size):
        rows = np.arange(batch * 100_000, (batch + 1) * 100_000)
        await sink.send(sm.Table.from_arrow({"sensor": rows % SENSORS, "reading": rows * 1.0}))


async def mean(ctx, tables, sink):
    totals = np.zeros(2)
    async for table in tables:
        totals += float(table["reading"].values.sum()), len(table)
    total, rows = await sm.all_reduce_async(totals)
    sink.send_metadata(total / rows)


async def scale(ctx, tables, means, sink):
    mean = await means.receive_metadata()

    def scaled(table):
        return sm.Table.from_arrow({"sensor": table["sensor"], "x": table["reading"] / mean})

    await streaming.map_in_order(ctx, tables, sink, scaled)


async def peaks(ctx, tables):
    found = {}
    with await sm.Shuffler.open_async(partitions=8) as shuffler:
        async for table in tables:
            await streaming.compute(shuffler.insert, table, "sensor")
        await shuffler.finish_async()
        for partition in shuffler.local_partitions:
            for piece in shuffler.extract(partition):
                best = piece.to_arrow().group_by("sensor").aggregate([("x", "max")])
                for sensor, peak in zip(*best.to_pydict().values(), strict=True):
                    found[sensor] = max(found.get(sensor, peak), peak)
    return found


def job(ctx):
    to_copy, read = streaming.channel()
    to_mean, for_mean = streaming.channel()
    to_scale, for_scale = streaming.channel()
    to_means, means = streaming.channel()
    to_peaks, scaled = streaming.channel()
    network = streaming.Network()
    network.add(source, to_copy)
    network.add(streaming.fan_out, read, [to_mean, to_scale], buffered=True)
    network.add(mean, for_mean, to_means)
    network.add(scale, for_scale, means, to_peaks)
    network.add(peaks, scaled)
    return network.run()[-1]


if __name__ == "__main__":
    found = sm.run(job, ranks=2, device_memory="24MiB", host_memory="24MiB")
    print({sensor: round(peak, 3) for sensor, peak in sorted((found[0] | found[1]).items())})
