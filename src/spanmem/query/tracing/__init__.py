"""Turns a `Dataset`'s function of a table into an expression, by calling it on an empty table.

trace.py makes that call, and says when its expression can be trusted. traced.py has the table and
the columns that the function sees, and calls.py builds the expression for each of their operators.
"""
