"""Translates Polars' optimised plan into a logical plan, or raises `Unsupported`.

Start with plans.py. Nothing here runs a query, or needs a rank.
"""
