"""What is known about a model beyond its energy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pgmbm.ir.arguments import Array
from pgmbm.ir.units import Label, Units


class Opaque:
    """A note that belongs to a layer above. The IR carries it, and files store it."""

    def to_data(self) -> Mapping[str, Any]:
        """Its content, as JSON data."""
        raise NotImplementedError

    def verify(self, units: Units) -> None:
        """Raise an `InvalidValueError` if it cannot describe these units."""

    def state_names(self, label: Label) -> list[Any] | None:
        """What it calls a unit's states, for printing."""
        return None


@dataclass(frozen=True)
class Stored(Opaque):
    """A note as a file held it, which its owner has yet to read."""

    data: Mapping[str, Any]

    def to_data(self) -> Mapping[str, Any]:
        return self.data


@dataclass(frozen=True)
class Notes:
    """Saved with a model, but not compared."""

    #: The one temperature at which a decimated model stands for its original.
    decimated_at: Any = None
    #: Mean and variance of each slot in the training data, NaN if hidden: where AIS starts.
    base_rates: Array | None = None
    #: For a model read from a problem file: (name, scale, shift) of scale * energy + shift.
    objective: tuple[str, float, float] | None = None
    #: For a model of a table's own columns: how their labels and scales become units' values.
    encoding: Opaque | None = None
