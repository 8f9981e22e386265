"""What a pass is, and how much one may add to a model."""

import math
from abc import ABC, abstractmethod
from enum import Enum
from typing import Any, ClassVar

from pgmbm.ir.arguments import Seed
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.model import Model


class Preserves(Enum):
    """What a pass promises to leave as it was."""

    DISTRIBUTION = "the energy of every state"
    MARGINAL = "log Z, and the marginal of the units that remain"
    MINIMA = "the lowest energy of every state of the units that remain"
    NOTHING = "nothing"


class Pass(ABC):
    """A rewrite of the IR. Subclass it as a frozen dataclass whose fields are its options."""

    preserves: ClassVar[Preserves] = Preserves.NOTHING

    @abstractmethod
    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        """The rewritten model. `data` has a column for each of the model's observed units."""


MAX_BYTES = 2**31


def check_budget(what: str, count: int, order: int, remedy: str) -> None:
    """Refuse to make `count` weights that have `order` indices each, if they pass the limit."""
    if count * 8 * (order + 1) > MAX_BYTES:
        shown = f"{count:,}" if count < 10**15 else f"about 10^{math.log10(count):.0f}"
        raise BudgetError(
            f"{what} would make {shown} weights, which need more than the limit of "
            f"{MAX_BYTES / 2**30:g} GiB; {remedy}"
        )
