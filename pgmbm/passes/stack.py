"""Putting one trained machine on top of another."""

import itertools
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pgmbm.io.models.formats import read
from pgmbm.ir.arguments import Array, Seed, share
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble, refuse_constraints
from pgmbm.ir.units import Group, Role, Selection, Units
from pgmbm.passes.base import Pass

#: Base rates are mixed with this much of uniform ones, so that their fields are finite.
_SMOOTHING = 0.02


@dataclass(frozen=True)
class Stack(Pass):
    """Add the hidden units of `upper`, whose visible units become the model's hidden units `on`.

    p(v, h, g) is proportional to p_lower(v, h) (p_upper(h, g) / q(h)) ** share, where q is
    independent units at the base rates of the upper machine's training data. Each machine alone
    gives h its whole input, so their plain product would count that input twice.

    Parameters
    ----------
    upper : Model, optional
        The machine to put on top.
    path : str or path, optional
        Its file, in place of `upper`.
    on : selection, optional
        The hidden units that its visible ones become, in order. By default all, or the last group.
    share : float
        The power of the upper machine, above 0 and up to 1.

    Examples
    --------
    >>> import pgmbm
    >>> lower, upper = pgmbm.rbm(4, 2, rng=0), pgmbm.rbm(2, 1, rng=1)
    >>> pgmbm.passes.Stack(upper).apply(lower).hidden_labels
    ('h[0]', 'h[1]', 'h2[0]')
    """

    upper: Any = None
    _: KW_ONLY
    path: str | Path | None = None
    on: Selection | None = None
    share: float = 0.5

    def __post_init__(self) -> None:
        if (self.upper is None) == (self.path is None):
            raise InvalidValueError("stack takes either the upper model or the path of its file")
        if self.path is None and not isinstance(self.upper, Model):
            raise InvalidValueError(
                f"upper must be a Model, such as program.model, not {type(self.upper).__name__}; "
                f"a file is given as path"
            )
        if self.upper is None and not isinstance(self.path, str | PathLike):
            raise InvalidValueError(f"path must name a file, not be {self.path!r}")
        share("share", self.share)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        upper: Model = self.upper if self.path is None else read(self.path)
        refuse_constraints("the upper machine of a stack", upper)
        above = upper.units
        shared = self._shared(model.units, above)
        units = Units.concatenate([model.units, self._new_layer(model.units, above)])
        place = np.empty(len(above), np.int64)
        place[above.observed], place[above.hidden] = shared, np.arange(model.n_units, len(units))

        def moved(groups: Any, to: Array) -> list[Factors]:
            return [Factors(to[g.index], self.share * g.weights, g.frozen) for g in groups]

        products = moved(
            [*upper.products.values(), *_without_base_rates(upper)], units.slots(place)
        )
        tables = moved(upper.table_groups, place)
        added = (0, units.n_slots - model.units.n_slots), (0, 0)
        notes = model.notes.by_slot(lambda known: np.pad(known, added, constant_values=np.nan))
        return assemble(
            units,
            [*model.products.values(), *products],
            [*model.table_groups, *tables],
            model.offset + self.share * upper.offset,
            replace(notes, objective=None),
        )

    def _shared(self, below: Units, above: Units) -> Array:
        """By default every hidden unit, or else the last group of them: a deep machine's top."""
        if len(above.inputs):
            raise InvalidValueError("the upper machine has input units, which no data would give")
        shared, wanted = below.hidden, above.observed
        if self.on is not None:
            shared = below.select(self.on)
        elif len(shared) > len(wanted):
            shared = shared[below.group[shared] == below.group[shared[-1]]]
        if len(seen := shared[below.role[shared] != Role.HIDDEN]):
            raise InvalidValueError(
                f"a machine is stacked on hidden units, and {below.label(seen[0])!r} is not one"
            )
        if len(shared) != len(wanted):
            raise InvalidValueError(
                f"the upper machine has {len(wanted)} visible units, but would stand on "
                f"{len(shared)} hidden ones; name as many with `on`"
            )
        differs = below.kind[shared] != above.kind[wanted]
        differs |= below.n_states[shared] != above.n_states[wanted]
        if differs.any():
            mine, theirs = shared[differs][0], wanted[differs][0]
            raise InvalidValueError(
                f"{below.label(mine)!r} is {_type_of(below, mine)}, but the upper machine's "
                f"{above.label(theirs)!r} is {_type_of(above, theirs)}"
            )
        return shared

    def _new_layer(self, below: Units, above: Units) -> Units:
        """The upper machine's hidden units, as the first free group of h2, h3, ..."""
        taken = {group.name for group in below.groups}
        taken |= {str(label).split("[")[0] for g in below.groups for label in g.labels or ()}
        name = next(f"h{depth}" for depth in itertools.count(2) if f"h{depth}" not in taken)
        layer = above.take(above.hidden)
        # A Gaussian's quadratic term takes its share too.
        sigma = np.where(layer.is_real, layer.sigma / np.sqrt(self.share), 1.0)
        position = np.arange(len(layer))
        return replace(
            layer, sigma=sigma, group=0 * position, position=position, groups=(Group(name),)
        )


def _type_of(units: Units, index: int) -> str:
    unit = units.describe(index)
    return unit.type + (f" with {unit.states} states" if unit.states else "")


def _without_base_rates(upper: Model) -> list[Factors]:
    """Biases that divide by q. A machine that was never trained has a uniform q."""
    units, rates = upper.units, upper.notes.base_rates
    if rates is None:
        return []
    biases = []
    for batch in units.batches(units.observed):
        precision = units.sigma[batch.units, None, None] ** -2.0
        neutral = batch.type.mean(np.zeros((*batch.slots.shape, 1)), precision)
        lean = np.nan_to_num(rates[batch.slots, :1] - neutral)
        lean *= 1 if batch.type.is_real else 1 - _SMOOTHING
        field = batch.type.field_for(neutral + lean, precision)
        biases.append(Factors.of(batch.slots.reshape(-1, 1), -field.ravel()))
    return biases
