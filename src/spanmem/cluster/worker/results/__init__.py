"""One task result in a worker's store: finding its arrays, freezing it, thawing it and sending it.

A result is *live* while it is the object that its task returned, and *frozen* while it is a small
pickle whose arrays lie in spillable buffers. Start with `result.py`, which moves between the two.
`search.py` finds the arrays in a live result, `pickling.py` freezes one, and `frames.py` is the
form in which one travels to another process.
"""
