"""A cache of frequent rows where kernels run, in front of any row source.

policy.py has the public `Cache` that asks for one, and source.py the cache itself. kernels.cu says
which rows it keeps.
"""
