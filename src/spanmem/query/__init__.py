"""Lazy tables over all ranks: plans, and the actors that run them."""
