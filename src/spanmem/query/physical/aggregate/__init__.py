"""Group-by and distinct.

Start with group_by.py, which has the plan nodes. They drive a reducer (reducers.py), which reduces
one batch by its groups (groups.py). spec.py names one aggregate.
"""
