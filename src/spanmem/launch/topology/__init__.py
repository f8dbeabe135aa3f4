"""Decides which GPU and how much memory each rank gets.

`placement.py` decides for processes that spanmem is about to start on this host.
`job_topology.py` decides for ranks that are running already, from what they say of themselves.
"""
