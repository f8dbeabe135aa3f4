"""Fits with Lightning, stops, and resumes from its checkpoint. Run alone or under torchrun.

It does so on spanmem's embedding and on torch's, and compares the two.
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

import spanmem as sm

ROWS, WIDTH = 24, 4


class Regression(lightning.LightningModule):
    def __init__(self, ours, seed=0):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        torch.manual_seed(seed)
        self.linear, start = torch.nn.Linear(WIDTH, 1), torch.randn(ROWS, WIDTH)
        if ours:
            self.embedding = sm.torch.Embedding(ROWS, WIDTH, init=lambda ids: start[ids.cpu()])
        else:
            self.embedding = torch.nn.Embedding.from_pretrained(start, freeze=False)

    def training_step(self, ids):
        self.manual_backward((self.linear(self.embedding(ids)) - 3).square().mean())
        for optimizer in self.optimizers():
            optimizer.step()
        self.zero_grad()

    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(optimizer, 0.5, "norm")

    def validation_step(self, ids):
        self.log("size", self.embedding(ids).norm(), batch_size=len(ids), sync_dist=True)

    def configure_optimizers(self):
        kind = sm.torch.Adagrad if self.hparams.ours else torch.optim.Adagrad
        dense = self.parameters() if self.hparams.ours else self.linear.parameters()
        return kind(self.embedding.parameters(), lr=0.1), torch.optim.Adam(dense, lr=0.1)


def fit(ctx, model, folder, epochs, checkpoint=None):
    # The ranks may share one GPU, which NCCL refuses.
    devices = [torch.device(ctx.device, 0) if ctx.device == "cuda" else torch.device("cpu")]
    shared = DDPStrategy(parallel_devices=devices * ctx.size, process_group_backend="gloo")
    trainer = lightning.Trainer(
        accelerator=ctx.device,
        devices=ctx.size if ctx.device == "cpu" else 1,
        strategy=shared if ctx.size > 1 else "auto",
        precision="16-mixed" if ctx.device == "cuda" else "32",
        max_epochs=epochs,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(torch.arange(64) * 7 % ROWS, batch_size=4)
    trainer.fit(model, loader, loader, ckpt_path=checkpoint)
    return trainer.checkpoint_callback.best_model_path


def rows_of(model):
    return model.embedding(torch.arange(ROWS)).detach().cpu()


def stop_and_resume(ctx, folder, ours):
    first = Regression(ours)
    checkpoint = fit(ctx, first, folder, 1)
    served = Regression.load_from_checkpoint(checkpoint, map_location="cpu", seed=1)
    torch.testing.assert_close(rows_of(served), rows_of(first))
    resumed = Regression(ours, seed=2)
    fit(ctx, resumed, folder, 2, checkpoint)
    assert not torch.allclose(rows_of(resumed), rows_of(first))
    return rows_of(resumed)


def main(ctx, folder):
    ours, theirs = (stop_and_resume(ctx, folder / str(ours), ours) for ours in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-2 if ctx.device == "cuda" else 1e-5)


if __name__ == "__main__":
    with sm.init(device=sys.argv[1], device_memory="64MiB") as ctx:
        main(ctx, Path(sys.argv[2]))
        sys.stdout.write(f"resumed alike on {ctx.size}\n")  # one write, which no rank splits
