"""Stores and loaders for PyTorch Geometric, which need neither pyg-lib nor torch-sparse."""

# Start reading at _loaders/base.py. Each folder imports only those below it:
#   _loaders/, _inference/  the two loaders; `infer_layerwise`
#   _sampling/              samples the subgraph around a batch's seeds
#   _data/                  reads a Data, a HeteroData or a pair of stores into one form
#   _stores/                `FeatureStore` and `GraphStore`
#   _conversion/            converts callers' tensors and edge indices

from spanmem.pyg._inference.layerwise import infer_layerwise
from spanmem.pyg._loaders.links import LinkNeighborLoader
from spanmem.pyg._loaders.nodes import NeighborLoader
from spanmem.pyg._stores.feature_store import FeatureStore
from spanmem.pyg._stores.graph_store import GraphStore

__all__ = ["FeatureStore", "GraphStore", "LinkNeighborLoader", "NeighborLoader", "infer_layerwise"]
