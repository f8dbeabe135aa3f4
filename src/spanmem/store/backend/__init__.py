"""Runs a store's calls on all ranks. A `DistTensor` or `KVStore` is a view of one backend.

Start with call.py, which has what every call does, and then tensor.py or kv.py. base.py has what
those two share, training included. operands.py and streams.py adapt to the caller's arrays.
"""
