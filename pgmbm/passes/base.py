"""What a pass is."""

from abc import ABC, abstractmethod
from enum import Enum
from typing import Any, ClassVar

from pgmbm.ir.arguments import Seed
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
