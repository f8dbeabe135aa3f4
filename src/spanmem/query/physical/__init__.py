"""The physical plan: the operators, and the executor that runs them as actors on each rank.

Start with plan.py, which defines a node. planner.py chooses the nodes, and executor.py runs them.
task_context.py has what passes between them, and pending.py says how several share one kernel.
"""
