"""The loader of batches around links."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.loader as pyg
from torch_geometric.sampler import NegativeSampling

from spanmem.context import Context
from spanmem.pyg._loaders.arguments import named_arguments
from spanmem.pyg._loaders.base import BaseLoader
from spanmem.pyg._loaders.link_inputs import LinkArguments, LinkInputs
from spanmem.pyg._sampling.options import pyg_sampler_settings


class LinkNeighborLoader(BaseLoader, pyg.LinkNeighborLoader):  # type: ignore[misc]
    """PyG's ``LinkNeighborLoader``, for all ranks together, in the way of `NeighborLoader`.

    ``edge_label_index`` is all the links, the same on every rank, as are their labels and times.
    With ``replicated=False``, each rank gives its own. ``exclude`` and ``reverse_edge_type`` leave
    a batch's links out of its subgraph, as in `Graph.sample_links`.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        *,
        input_id: Any = None,
        replicated: bool = True,
        allow_empty_batches: bool = False,
        exclude: str | None = None,
        reverse_edge_type: Any = None,
        strict_time: bool = False,
        time_window: float | None = None,
        temporal_comparison: str | None = None,
        custom_cls: Any = None,
        batch_size: int = 1,
        shuffle: bool | None = False,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        seed: int | None = None,
        prefetch: bool = True,
        ctx: Context | None = None,
        **kwargs: Any,
    ) -> None:
        named = named_arguments(locals())
        negatives = ("binary", neg_sampling_ratio) if neg_sampling_ratio else neg_sampling
        arguments = LinkArguments(
            links=edge_label_index,
            labels=edge_label,
            times=edge_label_time,
            input_ids=input_id,
            negatives=negatives,
            replicated=replicated,
            exclude=exclude,
            reverse_type=reverse_edge_type,
        )
        super().__init__(named, kwargs, functools.partial(LinkInputs, arguments))
        self.link_sampler = pyg_sampler_settings(self._sampler_options)
        self.neg_sampling = NegativeSampling.cast(negatives)
