"""Makes pandas keys hash alike wherever pandas finds them equal, whatever their dtypes.

Start reading at ``hash_keys.py``. ``objects.py`` hashes Python objects, and ``wide_integers.py``
finds the integers that a conversion to floats would round.
"""
