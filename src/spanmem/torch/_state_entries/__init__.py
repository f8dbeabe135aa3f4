"""Turns a store into an entry of a state dict, and loads it from one.

tensor.py does that for a `DistTensor`, and kv.py for a `KVStore`. On several ranks both use the
tensor subclass in sharded.py, which ``torch.distributed.checkpoint`` saves shard by shard.
"""
