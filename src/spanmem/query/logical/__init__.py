"""The logical plan: immutable nodes that say which rows a query gives. They run nothing.

plan.py has the base of all nodes, and the ways to walk and rewrite a plan. nodes.py and join.py
have the nodes. optimizer/ rewrites a plan, and physical/planner.py chooses its operators.
"""
