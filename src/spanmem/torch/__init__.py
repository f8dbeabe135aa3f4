"""Embeddings over spanmem's stores, and optimizers that update only the rows that were used."""

# Start with _embedding.py and _optimizers.py, the public classes. An embedding's rows lie in a
# store (_trainable_store.py), and their gradients wait in a _gradients.SparseGradient. torch sees
# only a parameter of no elements (_placeholder.py), whose grad is a proxy (_grad_proxy.py).
from spanmem.torch._embedding import Embedding
from spanmem.torch._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Embedding", "RMSprop"]
