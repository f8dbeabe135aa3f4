"""Files exchanged with the real WholeGraph, both ways."""

import importlib.util
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import spanmem as sm

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not importlib.util.find_spec("pylibwholegraph"), reason="pylibwholegraph is not installed"
    ),
]

RANKS, ROWS = 3, 1000
_generator = torch.Generator().manual_seed(0)
TABLES = {
    "float32": torch.randn(ROWS, 16, generator=_generator),
    "bfloat16": torch.randn(ROWS, 8, generator=_generator).bfloat16(),
    "int64": torch.randint(-(1 << 61), 1 << 61, (ROWS,), generator=_generator),
    "odd": torch.randn(ROWS, 7, generator=_generator),
}
PARQUET = ["float32", "int64", "odd"]
IDS = torch.randperm(2 * ROWS, generator=_generator) % ROWS

LR, DECAY, EPS = 0.05, 0.1, 1e-8
WEIGHTS = torch.rand(100, 13, generator=_generator)  # WholeGraph pads these rows to 16
OPTIMIZERS = {
    "SGD": ("sgd", {"weight_decay": DECAY}),
    "Adam": ("adam", {"weight_decay": DECAY, "epsilon": EPS}),
    "AdamW": ("adam", {"weight_decay": DECAY, "epsilon": EPS, "adam_w": 1.0}),
    "Adagrad": ("adagrad", {"weight_decay": DECAY, "epsilon": EPS}),
    "RMSprop": ("rmsprop", {"weight_decay": DECAY, "epsilon": EPS}),
}


def draw_step():
    """Some rows come twice and some not at all, so that their counts of steps differ.

    A column has one sign, since these optimizers magnify the rounding of a sum near zero.
    """
    (rows, width), count = WEIGHTS.shape, 80
    ids = torch.randint(rows, (count,), generator=_generator)
    signs = 2 * torch.randint(2, (width,), generator=_generator) - 1
    return ids, signs * (0.5 + torch.rand(count, width, generator=_generator))


STEPS = [draw_step() for _ in range(5)]


def write_tables(ctx, folder):
    for name, table in TABLES.items():
        with sm.DistTensor(tuple(table.shape), table.dtype) as x:
            x.local().copy_(table.split(sm.all_gather(len(x.local())))[ctx.rank])
            sm.barrier()
            x.to_parts(str(folder / name))
            if name in PARQUET:
                x.to_parquet(folder / f"parquet-{name}", scalar_columns=True)


class Trainer:
    def __init__(self, x, name, device):
        from spanmem import torch as smt

        options = {} if name == "SGD" else {"eps": EPS}
        self.x, self.device, self.embedding = x, device, smt.Embedding.from_store(x)
        self.optimizer = getattr(smt, name)(self.embedding, lr=LR, weight_decay=DECAY, **options)

    def take(self, steps):
        for ids, gradients in steps:
            self.embedding.add_gradients(ids.to(self.device), gradients.to(self.device))
            self.optimizer.step()

    def weights(self):
        return self.x.gather(torch.arange(len(WEIGHTS), device=self.device)).cpu()


@contextmanager
def training(name, device, weights=WEIGHTS):
    with sm.DistTensor(tuple(weights.shape), weights.dtype) as x:
        x.local().copy_(weights)
        yield Trainer(x, name, device)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-5)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """For each test, not for the session, whose order would run WholeGraph once a device."""
    return request.param


@pytest.fixture(scope="module")
def exchange(sessions, tmp_path_factory):
    """WholeGraph's folder and how it ended. If it aborts, what it had written is still tested."""
    folder = tmp_path_factory.mktemp("wholegraph")
    for side in ("ours", "theirs"):
        (folder / side).mkdir()
    sessions("cpu", RANKS).run(write_tables, folder / "ours")
    with sm.init(device="cuda", device_memory="1GiB", host_memory="1GiB"):
        for name in OPTIMIZERS:
            with training(name, "cuda") as trainer:
                trainer.take(STEPS[:2])
                trainer.embedding.to_parts(str(folder / "ours" / name))
    given = {"ranks": RANKS, "tables": TABLES, "parquet": PARQUET, "ids": IDS, "lr": LR}
    given |= {"optimizers": OPTIMIZERS, "shape": list(WEIGHTS.shape), "steps": STEPS[2:4]}
    torch.save(given, folder / "given.pt")
    command = [sys.executable, "-m", "tests.store.wholegraph_side", folder]
    root = Path(__file__).parents[2]
    ended = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=180)
    return folder / "theirs", ended


@pytest.fixture
def theirs(exchange):
    return exchange[0]


def test_wholegraph_meets_no_error(exchange):
    _, ended = exchange
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.parametrize(
    ("files", "name"), [("parts", n) for n in TABLES] + [("parquet", n) for n in PARQUET]
)
def test_wholegraph_loads_what_three_ranks_wrote(theirs, files, name):
    gathered = torch.load(theirs / f"{files}-{name}.pt")
    assert gathered["shape"] == TABLES[name].shape
    torch.testing.assert_close(gathered["rows"], TABLES[name][IDS], rtol=0, atol=0)


@pytest.mark.parametrize("name", TABLES)
def test_we_load_wholegraphs_parts(theirs, ctx, name):
    table = TABLES[name]
    width = table.shape[1] if table.dim() == 2 else 0
    with sm.DistTensor.from_parts(str(theirs / name), table.dtype, width) as x:
        torch.testing.assert_close(x.local().cpu(), table, rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_wholegraph_resumes_our_training(theirs, ctx, name):
    with training(name, ctx.device) as trainer:
        trainer.take(STEPS[:4])
        assert_close(torch.load(theirs / f"weights-{name}.pt"), trainer.weights())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_we_resume_wholegraphs_training(theirs, ctx, name):
    with (
        training(name, ctx.device) as unbroken,
        training(name, ctx.device, torch.zeros_like(WEIGHTS)) as resumed,
    ):
        resumed.embedding.read_parts(str(theirs / name))
        assert torch.equal(resumed.weights(), torch.load(theirs / f"weights-{name}.pt"))
        unbroken.take(STEPS)
        resumed.take(STEPS[4:])
        assert_close(resumed.weights(), unbroken.weights())
