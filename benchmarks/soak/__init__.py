"""Mixed work on small budgets, with ranks killed at random: `python -m benchmarks.soak`."""


class Fault(Exception):
    """A wrong row, a wrong or late error, or a leak."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Fault(otherwise)
