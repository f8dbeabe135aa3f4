"""PyG's `FeatureStore` over distributed tensors, and its `GraphStore` over distributed graphs."""
