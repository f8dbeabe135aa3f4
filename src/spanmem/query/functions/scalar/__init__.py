"""The scalar functions that mean what they do in Polars, a family in each file.

Their arguments have the types that Polars' planner has coerced them to. operands.py and
fixed_point.py have what several families share.
"""
