"""Describes one optimizer step on a row, or a plain addition to it."""

import enum
import math
from typing import NamedTuple

from spanmem.store.kernels.update.structs import UpdateFactors


class UpdateMethod(enum.IntEnum):
    ADD = 0
    SGD = 1
    ADAM = 2
    ADAGRAD = 3
    RMSPROP = 4


class StateNames(NamedTuple):
    """The columns of an optimizer's state for each row. None stands for one that it lacks."""

    first: str | None = None
    """SGD's momentum, Adam's first moment, Adagrad's sum or RMSprop's mean square."""
    second: str | None = None
    """Adam's second moment."""
    steps: str | None = None
    """The number of steps that the row has taken."""


class UpdateRule(NamedTuple):
    """An optimizer's method and settings, as one kernel takes them for all methods.

    A row's gradient is ``scale`` times the sum of those given, plus ``decay`` times the row.
    The meaning of ``a`` and ``b`` depends on the method:

    ======== ============ =================================
    method   a            b
    ======== ============ =================================
    SGD      momentum     1 for Nesterov's momentum, else 0
    ADAM     first beta   second beta
    ADAGRAD  ``lr_decay`` ``initial_accumulator_value``
    RMSPROP  alpha        0
    ======== ============ =================================
    """

    method: UpdateMethod = UpdateMethod.ADD
    scale: float = 1.0
    lr: float = 0.0
    decay: float = 0.0
    shrink: float = 1.0
    """Adam first multiplies the row by this, which gives AdamW's decoupled weight decay."""
    a: float = 0.0
    b: float = 0.0
    eps: float = 0.0
    states: StateNames = StateNames()

    def factors(self) -> UpdateFactors:
        a, b = self.a, self.b
        return UpdateFactors(
            scale=self.scale,
            lr=self.lr,
            decay=self.decay,
            shrink=self.shrink,
            a=a,
            b=b,
            one_minus_a=1 - a,
            one_minus_b=1 - b,
            eps=self.eps,
            log_a=math.log(a) if a > 0 else -math.inf,
            log_b=math.log(b) if b > 0 else -math.inf,
        )


ADD = UpdateRule()
