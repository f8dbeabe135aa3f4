"""`infer_layerwise`, which computes a model's output for every node, one layer at a time.

Start reading at ``layerwise.py``. ``layers.py`` splits the model, ``receptive_field.py`` finds how
many hops each layer reads, and ``runner.py`` runs it.
"""
