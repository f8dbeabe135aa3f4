"""WholeGraph's tensors, embeddings, cache policies and optimizers, over `DistTensor`.

Start reading at ``tensor.py``.
"""
