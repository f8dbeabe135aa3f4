"""Embeddings over spanmem's stores, and optimizers that update only the rows that were used."""

from spanmem.torch._embedding import Embedding
from spanmem.torch._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Embedding", "RMSprop"]
