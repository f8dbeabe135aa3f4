"""The sampling methods of both kinds of graph."""


class Sampling:
    pass
