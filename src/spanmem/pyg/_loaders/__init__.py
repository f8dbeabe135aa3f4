"""`NeighborLoader` and `LinkNeighborLoader`. Start reading at ``base.py``, which runs their epochs.

A schedule (``schedules.py``) says which inputs a rank takes at each step. ``nodes.py`` or
``link_inputs.py`` samples the subgraph around those, and ``batches.py`` gathers its attributes
into a batch. ``prefetch.py`` does all that one step ahead.
"""
