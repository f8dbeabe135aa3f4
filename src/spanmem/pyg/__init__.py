"""Stores and loaders for PyTorch Geometric, which need neither pyg-lib nor torch-sparse."""

from spanmem.pyg._inference.layerwise import infer_layerwise
from spanmem.pyg._loaders.links import LinkNeighborLoader
from spanmem.pyg._loaders.nodes import NeighborLoader
from spanmem.pyg._stores.feature_store import FeatureStore
from spanmem.pyg._stores.graph_store import GraphStore

__all__ = ["FeatureStore", "GraphStore", "LinkNeighborLoader", "NeighborLoader", "infer_layerwise"]
