"""Stores and loaders for PyTorch Geometric, which need neither pyg-lib nor torch-sparse."""

from spanmem.pyg._feature_store import FeatureStore
from spanmem.pyg._graph_store import GraphStore
from spanmem.pyg._layerwise import infer_layerwise
from spanmem.pyg._links import LinkNeighborLoader
from spanmem.pyg._nodes import NeighborLoader

__all__ = ["FeatureStore", "GraphStore", "LinkNeighborLoader", "NeighborLoader", "infer_layerwise"]
