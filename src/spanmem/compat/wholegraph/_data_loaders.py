"""WholeGraph's loaders of labelled nodes, which are torch's own loaders."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler


def create_node_classification_datasets(data_and_label: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return lists of ``(id, label)`` for training, validation and testing.

    They come from ``train_idx`` and ``train_label``, and likewise for ``valid`` and ``test``.
    """

    def pairs(part: str) -> list[tuple[Any, Any]]:
        ids, labels = data_and_label[f"{part}_idx"], data_and_label[f"{part}_label"]
        if len(ids) != len(labels):
            raise ValueError(
                f"{part}_idx has {len(ids):,} items, but {part}_label has {len(labels):,}; give a "
                "label for each"
            )
        return list(zip(ids, np.asarray(labels).astype(np.int64), strict=True))

    return tuple(map(pairs, ("train", "valid", "test")))


def get_train_dataloader(
    train_dataset: Any,
    batch_size: int,
    *,
    replica_id: int = 0,
    num_replicas: int = 1,
    num_workers: int = 0,
) -> DataLoader:
    """Return a loader of one of equal shares, in an order that ``sampler.set_epoch`` changes."""
    share = DistributedSampler(train_dataset, num_replicas, replica_id, drop_last=True)
    return _loader(
        train_dataset, batch_size, num_workers, sampler=share, persistent_workers=num_workers > 0
    )


def get_valid_test_dataloader(
    valid_test_dataset: Any, batch_size: int, *, num_workers: int = 0
) -> DataLoader:
    """Return a loader of the whole dataset, in order, on every rank."""
    return _loader(valid_test_dataset, batch_size, num_workers)


def _loader(dataset: Any, batch_size: int, workers: int, **options: Any) -> DataLoader:
    pinned = torch.cuda.is_available()
    return DataLoader(dataset, batch_size, num_workers=workers, pin_memory=pinned, **options)
