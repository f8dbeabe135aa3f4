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
    The meaning of the two method parameters depends on the method:

    ======== ============= =================================
    method   method_param1 method_param2
    ======== ============= =================================
    SGD      momentum      1 for Nesterov's momentum, else 0
    ADAM     beta1         beta2
    ADAGRAD  ``lr_decay``  ``initial_accumulator_value``
    RMSPROP  alpha         0
    ======== ============= =================================
    """

    method: UpdateMethod = UpdateMethod.ADD
    scale: float = 1.0
    lr: float = 0.0
    decay: float = 0.0
    shrink: float = 1.0
    """Adam first multiplies the row by this, which gives AdamW's decoupled weight decay."""
    method_param1: float = 0.0
    method_param2: float = 0.0
    eps: float = 0.0
    states: StateNames = StateNames()

    @property
    def betas(self) -> tuple[float, float]:
        """Adam's decay rates for its first and second moments."""
        return self.method_param1, self.method_param2

    @property
    def initial_sum(self) -> float:
        """The value from which Adagrad's sums start."""
        return self.method_param2

    def factors(self) -> UpdateFactors:
        beta1, beta2 = self.betas  # Only Adam reads their logarithms.
        return UpdateFactors(
            scale=self.scale,
            lr=self.lr,
            decay=self.decay,
            shrink=self.shrink,
            method_param1=self.method_param1,
            method_param2=self.method_param2,
            one_minus_param1=1 - self.method_param1,
            one_minus_param2=1 - self.method_param2,
            eps=self.eps,
            log_beta1=math.log(beta1) if beta1 > 0 else -math.inf,
            log_beta2=math.log(beta2) if beta2 > 0 else -math.inf,
        )


ADD = UpdateRule()
