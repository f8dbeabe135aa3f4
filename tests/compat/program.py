"""A program for WholeGraph: ``program.py FOLDER DEVICE [SECTION ...]``, with its launch flags.

It knows nothing of spanmem. A section yields ``(what, found, wanted)``, the last from plain torch,
and each rank saves those as FOLDER/SECTION-RANK.pt. It keeps to what WholeGraph 26.10 survives:
no empty calls, no scatter to a hierarchy, and none of the methods that are broken there.
"""

import argparse
import importlib.util
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

ROWS, WIDTH, NODES, LR = 301, 13, 60, 0.05
TYPES = ["continuous", "chunked", "distributed"]
OPTIMIZERS = {
    "sgd": ("sgd", {}, torch.optim.SGD, {}),
    "adam": ("adam", {"beta1": 0.8}, torch.optim.Adam, {"betas": (0.8, 0.999)}),
    "adamw": ("adam", {"adam_w": 1.0}, torch.optim.AdamW, {}),
    "adagrad": ("adagrad", {}, torch.optim.Adagrad, {"eps": 1e-8}),
    "rmsprop": ("rmsprop", {"alpha": 0.9}, torch.optim.RMSprop, {"alpha": 0.9}),
}
STATES = {
    "adam": {"m": "exp_avg", "v": "exp_avg_sq", "beta12t": "step"},
    "adagrad": {"state_sum": "sum"},
    "rmsprop": {"v": "square_avg"},
}


def drawn(seed, most, *shape):
    return torch.randint(most, shape, generator=torch.Generator().manual_seed(seed))


TABLE = drawn(0, 2000, ROWS, WIDTH) / 16 - 60
DEGREES = drawn(1, 9, NODES)
OFFSETS = torch.cat([DEGREES.new_zeros(1), DEGREES.cumsum(0)])
COLUMNS, OWNERS = drawn(2, NODES, int(OFFSETS[-1])), torch.arange(NODES).repeat_interleave(DEGREES)


class Rank:
    def __init__(self, wg, folder, device):
        self.wg, self.folder, self.device = wg, folder, device
        self.rank, self.size = wg.get_rank(), wg.get_world_size()
        place = self.rank, self.size, wg.get_local_rank(), wg.get_local_size()
        self.comm, self.node = wg.init_torch_env_and_create_wm_comm(*place, wm_log_level="warn")
        self.ids = drawn(10 + self.rank, ROWS, 500).to(device)

    def meet(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.comm.barrier()

    def fill(self, tensor, values):
        own, first = tensor.get_local_tensor()
        own.copy_(values[first : first + len(own)])
        self.meet()
        return tensor

    def tensor(self, values, kind="chunked", location="cuda", strides=None, partition=None):
        like = list(values.shape), values.dtype, strides, partition
        made = self.wg.create_wholememory_tensor(self.comm, kind, location, *like)
        return self.fill(made, values)

    def embedding(self, kind="chunked", location="cuda", **options):
        like = torch.float32, [ROWS, WIDTH]
        made = self.wg.create_embedding(self.comm, kind, location, *like, **options)
        self.fill(made.get_embedding_tensor(), TABLE)
        return made

    def gathered(self, what, source, values=TABLE):
        return what, source.gather(self.ids), values[self.ids.cpu()]

    def read(self, prefix, width):
        names = self.wg.get_part_file_list(str(self.folder / prefix), self.size)
        return torch.from_numpy(np.hstack([np.fromfile(n, "f4") for n in names])).view(-1, width)


def communicators(r):
    wg, ones = r.wg, torch.ones(1, device=r.device)
    torch.distributed.all_reduce(ones)
    yield "torch's group", int(ones), r.size
    comms = [r.comm, r.node, wg.get_local_device_communicator(), wg.create_group_communicator(1)]
    comms.append(wg.split_communicator(r.comm, 5, -r.rank))
    wanted = [(r.rank, r.size)] * 2 + [(0, 1)] * 2 + [(r.size - 1 - r.rank, r.size)]
    yield "places", [(comm.get_rank(), comm.get_size()) for comm in comms], wanted
    yield "no color", wg.split_communicator(r.comm, -1), None
    yield "cached", wg.get_global_communicator() is r.comm, True
    yield "support", r.comm.support_type_location("chunked", "cpu"), True
    yield "clique", len(r.comm.get_clique_info()), 6
    yield "backend", r.comm.distributed_backend, "nccl"
    wg.destroy_communicator(comms[3])


def tensors(r, kind, location):
    x = r.tensor(TABLE, kind, location)
    yield "form", (x.shape, x.stride(), x.dtype), ((ROWS, WIDTH), (WIDTH, 1), torch.float32)
    yield r.gathered("gather", x)
    yield "cast", x.gather(r.ids.int(), force_dtype=torch.half), TABLE[r.ids.cpu()].half()
    own, first = x.get_local_tensor(host_view=location == "cpu")
    share = -(-ROWS // r.size)
    yield "own", own.clone(), TABLE[r.rank * share :][:share]
    yield "first", first, r.rank * share
    if kind == "continuous" or (kind, location) == ("chunked", "cpu"):
        yield "whole", x.get_global_tensor().clone(), TABLE
    if kind != "hierarchy":
        r.meet()
        ids = torch.cat([torch.arange(r.rank, ROWS - 1, r.size), torch.tensor([-1])])
        x.scatter((-TABLE[ids]).double().to(r.device), ids.to(r.device))
        r.meet()
        yield r.gathered("scatter", x, torch.cat([-TABLE[:-1], TABLE[-1:]]))
    r.meet()
    r.wg.destroy_wholememory_tensor(x)


def forms(r):
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.double):
        for values in (TABLE.to(dtype), TABLE[:, 0].to(dtype)):
            yield r.gathered(f"{values.dim()}-D {dtype}", r.tensor(values), values)
    counts = np.array([7] * (r.size - 1) + [ROWS - 7 * (r.size - 1)], np.uintp)
    x = r.tensor(TABLE, "continuous", strides=[16, 1], partition=counts)
    yield "partition", x.get_local_tensor()[1], 7 * r.rank
    yield r.gathered("padded", x)
    part, ids = x.get_sub_tensor([5, 2], [-1, 9]), r.ids % (ROWS - 5)
    yield "part", (part.shape, part.stride(), part.storage_offset()), ((ROWS - 5, 7), (16, 1), 82)
    yield "part's rows", part.gather(ids), TABLE[5:, 2:9][ids.cpu()]
    ops, rows = (
        importlib.import_module("pylibwholegraph.torch.wholememory_ops"),
        -TABLE[r.ids.cpu()],
    )
    r.meet()
    ops.wholememory_scatter_functor(rows.to(r.device), r.ids, x.wmb_tensor)
    r.meet()
    yield "ops", ops.wholememory_gather_forward_functor(x.wmb_tensor, r.ids), rows


def files(r):
    wg, place = r.wg, (r.comm, "chunked", "cuda")
    raw, columns = ([str(r.folder / f"{n}.{end}") for n in range(3)] for end in ("bin", "parquet"))
    if r.rank == 0:
        for rows, one, other in zip(TABLE.split([200, 1, ROWS - 201]), raw, columns, strict=True):
            rows.numpy().tofile(one)
            pq.write_table(pa.table({f"c{n}": c for n, c in enumerate(rows.numpy().T)}), other)
    r.meet()
    x = wg.create_wholememory_tensor_from_filelist(*place, raw, torch.float32, WIDTH, 16)
    yield r.gathered("binary", x)
    y = wg.create_wholememory_tensor_from_filelist(*place, columns, x.dtype, file_format="auto")
    yield r.gathered("parquet", y)
    r.tensor(torch.ones(2 * ROWS, WIDTH)).to_file_prefix(str(r.folder / "parts"))
    x.to_file_prefix(str(r.folder / "parts"))
    r.meet()
    yield "overwritten", r.read("parts", WIDTH), TABLE
    z = r.tensor(TABLE * 0, "distributed")
    z.from_file_prefix(str(r.folder / "parts"))
    yield r.gathered("parts", z)
    for block in (0, 8):
        x = wg.create_embedding_from_filelist(*place, raw, y.dtype, WIDTH, round_robin_size=block)
        yield r.gathered(f"embedding in blocks of {block}", x)


def caches(r):
    for kind in ("none", "local_device", "local_node", "all_devices"):
        policy = r.wg.create_builtin_cache_policy(kind, "continuous", "cpu", "readonly", 0.25)
        x = r.embedding("continuous", "cpu", cache_policy=policy)
        for adjust in (True, True, False):
            x.set_adjust_cache(adjust)
            yield r.gathered(kind, x)


def fresh(r):
    x = r.wg.create_embedding(r.comm, "chunked", "cuda", TABLE.dtype, [400, 64], random_init=True)
    own = x.get_embedding_tensor().get_local_tensor()[0]
    bound = (6 / (len(own) + 64)) ** 0.5
    yield "Xavier's bound", 0.99 * bound < float(own.abs().max()) < 1.001 * bound, True
    yield "form", (x.shape, x.dim(), x.get_optimizer_state_names()), ((400, 64), 2, [])
    r.meet()
    r.wg.destroy_embedding(x)


def train(r, name, kind, location="cuda", cached=False):
    """The oracle has a dense parameter for each row. A column's gradients have one sign, since
    these optimizers magnify the rounding of a sum near zero.
    """
    wg, (their_name, settings, dense_kind, dense_settings) = r.wg, OPTIMIZERS[name]
    cache = "all_devices" if cached else "none"
    policy = wg.create_builtin_cache_policy(cache, kind, location, "readwrite", 0.25)
    x, settings = (
        r.embedding(kind, location, cache_policy=policy),
        {"weight_decay": 1e-3} | settings,
    )
    optimizer = wg.create_wholememory_optimizer(x, their_name, settings)
    rows = [torch.nn.Parameter(row.clone()) for row in TABLE]
    dense = dense_kind(rows, lr=LR, weight_decay=1e-3, **dense_settings)
    module, signs = wg.WholeMemoryEmbeddingModule(x), 2 * drawn(3, 2, WIDTH) - 1
    for step in range(3):
        ids = drawn(20 + step, ROWS, r.size, 2, 30)
        grads = signs * (0.5 + drawn(30 + step, 64, *ids.shape, WIDTH) / 64)
        own_ids, own_grads = ids[r.rank].to(r.device), grads[r.rank].to(r.device)
        (module(own_ids[0]) * own_grads[0]).sum().backward()
        x.add_gradients(own_ids[1], own_grads[1])
        optimizer.step(LR)
        dense.zero_grad()
        sums = torch.zeros_like(TABLE).index_add(0, ids.flatten(), grads.view(-1, WIDTH))
        for row in ids.unique().tolist():
            rows[row].grad = sums[row]
        dense.step()
        yield r.gathered(f"step {step}", x, torch.stack(rows).detach())
    with torch.no_grad():
        found, wanted = module.eval()(r.ids), torch.stack(rows)[r.ids.cpu()]
    yield "evaluation", found, wanted
    states = STATES.get(their_name, {})
    yield "states", x.get_optimizer_state_names(), list(states)
    if cached:
        return  # WholeGraph would save stale rows, and its writeback_all_cache raises
    r.meet()
    x.save(str(r.folder / name))
    r.meet()
    for state, torchs in states.items():
        wanted = torch.stack([dense.state[row].get(torchs, 0 * row[0]) + 0 * row for row in rows])
        if state == "beta12t":
            wanted = torch.tensor(dense.defaults["betas"]) ** wanted[:, :1]
        yield state, r.read(f"{name}_{state}", wanted.shape[1]), wanted.detach()
    y = r.embedding(kind, location)
    wg.create_wholememory_optimizer([y], their_name, settings)
    y.load(str(r.folder / name))
    for each in (x, y):
        each.add_gradients(own_ids[0], own_grads[0])
        each.apply_gradients(LR)
    r.meet()
    yield "resumed", y.gather(r.ids), x.gather(r.ids).cpu()


def structure(r, kind, dtype):
    graph, weights = r.wg.GraphStructure(), 1.0 + drawn(4, 5, len(COLUMNS))
    graph.set_csr_graph(r.tensor(OFFSETS, kind), r.tensor(COLUMNS.to(dtype), kind))
    graph.set_edge_attribute("weight", r.tensor(weights, kind))
    return graph, (drawn(40 + r.rank, 1 << 30, NODES).argsort()[:20]).to(r.device, dtype)


def one_hop(r, kind, dtype, weighted=False):
    graph, centres = structure(r, kind, dtype)
    yield "counts", (graph.node_count, graph.edge_count), (NODES, len(COLUMNS))
    sample = graph.unweighted_sample_without_replacement_one_hop
    if weighted:
        sample = partial(graph.weighted_sample_without_replacement_one_hop, "weight")
    degrees, whole = DEGREES[centres.cpu()], {"need_center_local_output": True}
    for fanout in (3, 8) if weighted else (3, 8, 0, -1):
        found = sample(centres, fanout, random_seed=7, need_edge_output=True, **whole)
        offsets, neighbours, places, edges = (each.cpu() for each in found)
        counts = degrees.clamp(max=fanout) if fanout > 0 else degrees
        yield f"offsets at {fanout}", offsets, torch.cat([OFFSETS[:1], counts.cumsum(0)]).int()
        yield f"centres at {fanout}", places, torch.arange(20).repeat_interleave(counts).int()
        yield f"neighbours at {fanout}", torch.equal(neighbours, COLUMNS[edges].to(dtype)), True
        yield f"owners at {fanout}", OWNERS[edges], centres.cpu()[places].long()
        yield f"distinct at {fanout}", len(edges.unique()), int(counts.sum())
        yield f"dtypes at {fanout}", (neighbours.dtype, edges.dtype), (dtype, torch.int64)
        again = sample(centres, fanout, random_seed=7)
        yield f"again at {fanout}", (len(again), torch.equal(again[1], found[1])), (2, True)


def layers(r, kind, dtype):
    graph, seeds = structure(r, kind, dtype)
    for fanouts, weights in [([-1, 8], None), ([2, 4], None), ([8, 8], "weight")]:
        if weights and kind == "distributed":
            continue
        found = graph.multilayer_sample_without_replacement(seeds, fanouts, weights)
        nodes, edges, offsets, columns = ([each.cpu() for each in some] for some in found)
        yield "seeds", nodes[-1], seeds.cpu()
        yield "dtypes", [s[0].dtype for s in found], [dtype] + [torch.int32] * 3
        for n, fanout in enumerate(reversed(fanouts)):
            sources, targets = nodes[n].long(), nodes[n + 1].long()
            pairs = (targets[edges[n][1]] * NODES + sources[edges[n][0]]).sort().values
            every = (OWNERS * NODES + COLUMNS)[torch.isin(OWNERS, targets)].sort().values
            counts = DEGREES[targets].clamp(max=fanout) if fanout > 0 else DEGREES[targets]
            facts = [
                torch.equal(sources[: len(targets)], targets),
                sorted(sources.tolist()) == sorted({*targets.tolist(), *(pairs % NODES).tolist()}),
                torch.equal(offsets[n].diff().long(), counts),
                torch.equal(edges[n][1].long(), torch.repeat_interleave(counts)),
                torch.equal(columns[n], edges[n][0]),
                bool(torch.isin(pairs, every).all()),
            ]
            yield f"layer {n} of {fanouts}", facts, [True] * 6
            if 8 in fanouts:
                yield f"edges {n} of {fanouts}", pairs, every


def graph_ops(r):
    ops = r.wg.graph_ops
    for dtype in (torch.int32, torch.int64):
        given = torch.tensor([70, 3, 41], dtype=dtype), COLUMNS.to(dtype)
        nodes, places = ops.append_unique(*(each.to(r.device) for each in given), True)
        yield "targets first", nodes[:3], given[0]
        yield "each once", nodes.sort().values, torch.cat(given).unique()
        yield "places", (places.dtype, nodes[places].tolist()), (torch.int32, COLUMNS.tolist())
    offsets, columns = ops.add_csr_self_loop(OFFSETS.int().to(r.device), COLUMNS.int().to(r.device))
    yield "offsets", offsets, (OFFSETS + torch.arange(NODES + 1)).int()
    rows = [[n, *row.tolist()] for n, row in enumerate(COLUMNS.split(DEGREES.tolist()))]
    yield "columns", columns, torch.tensor([n for row in rows for n in row]).int()


def rmm(r):
    for on in (r.device == "cpu" or bool(importlib.util.find_spec("rmm")), False):
        r.wg.set_rmm_enabled(on)
        yield "switch", r.wg.is_rmm_enabled(), on
        x = r.tensor(TABLE, "distributed")
        yield r.gathered("gather", x)
        r.meet()
        r.wg.destroy_wholememory_tensor(x)


def _sections():
    """Those that WholeGraph is likeliest to abort in come last."""
    places = [(kind, location) for kind in TYPES for location in ("cuda", "cpu")]
    found = {f"{k}-{at}": partial(tensors, kind=k, location=at) for k, at in places}
    for name, kind in zip(OPTIMIZERS, TYPES * 2, strict=False):
        found[f"train-{name}"] = partial(train, name=name, kind=kind)
    for kind, dtype in zip(TYPES, (torch.int64, torch.int32, torch.int64), strict=True):
        found[f"one-hop-{kind}"] = partial(one_hop, kind=kind, dtype=dtype)
        found[f"layers-{kind}"] = partial(layers, kind=kind, dtype=dtype)
    found["weighted"] = partial(one_hop, kind="chunked", dtype=torch.int32, weighted=True)
    found |= {f.__name__: f for f in (graph_ops, forms, files, fresh, caches, communicators, rmm)}
    found["train-cached"] = partial(train, name="adam", kind="chunked", location="cpu", cached=True)
    return found | {"hierarchy": partial(tensors, kind="hierarchy", location="cuda")}


SECTIONS = _sections()


def main(args):
    import pylibwholegraph.torch as wg

    r = Rank(wg, args.folder, args.device)
    (args.folder / "library").write_text(wg.init.__module__.partition(".")[0])
    for name in args.sections or SECTIONS:
        report = []
        try:
            for what, found, wanted in SECTIONS[name](r):
                report.append(
                    (what, found.detach().cpu() if torch.is_tensor(found) else found, wanted)
                )
        except Exception:
            if r.size > 1:  # the others would wait for this one
                raise
            report.append(("the end", traceback.format_exc(), "no error"))
        r.meet()
        torch.save(report, args.folder / f"{name}-{r.rank}.pt")
    wg.finalize()


if __name__ == "__main__":
    import pylibwholegraph.torch as wg

    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("device")
    parser.add_argument("sections", nargs="*")
    wg.add_distributed_launch_options(parser)
    args = parser.parse_args()
    wg.distributed_launch(args, partial(main, args))
