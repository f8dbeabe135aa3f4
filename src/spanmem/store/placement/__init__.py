"""Decides where a store's rows lie, and allocates them there.

sharded.py has a `DistTensor`'s columns, with their layouts and the sources that read them.
growable.py has a `KVStore`'s. shared_memory.py maps the shards of a host's ranks into each other,
and shard_locks.py lets those ranks write them without a collective call.
"""
