"""The physical plan: the operators, and the executor that runs them as actors on each rank.

Start with plan.py, which defines a node, and executor.py, which runs a plan. task_context.py has
what passes between nodes. Every other file is an operator, or a few related ones.
"""
