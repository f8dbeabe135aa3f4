"""What a `Column` computes where one kernel of kernels/compute is not enough.

- columns.py: casts, null tests, ``is_in`` and ``where`` for any type, with pyarrow as the fallback.
- coded.py: compares, sorts and joins coded text without decoding it.
- ordered.py: sorts and concatenates ordered dictionaries by the order of their categories.
- ordered_operands.py: compares them, and chooses between them.
"""
