"""What a pass is, and how much one may add to a model."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from enum import Enum
from functools import wraps
from typing import Any, ClassVar

from pgmbm.ir.arguments import Seed
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.model import Model


class Preserves(Enum):
    """What a pass promises to leave as it was.

    Examples
    --------
    >>> from pgmbm import passes
    >>> passes.ToSpin().preserves.value
    'the energy of every state'
    """

    DISTRIBUTION = "the energy of every state"
    MARGINAL = "log Z, and the marginal of the units that remain"
    MINIMA = "the lowest energy of every state of the units that remain"
    OPTIMA = "the lowest energy and the states that have it; constraints may become weights"
    NOTHING = "nothing"


class Pass(ABC):
    """A rewrite of the IR. Subclass it as a frozen dataclass whose fields are its options.

    Attributes
    ----------
    preserves : Preserves
        What the pass leaves as it was. By default, nothing.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from pgmbm import Model, passes
    >>> @dataclass(frozen=True)
    ... class Shrink(passes.Pass):
    ...     factor: float = 0.5
    ...
    ...     def apply(self, model, *, data=None, rng=None):
    ...         index, weights = model.factors(2)
    ...         return model.with_factors(index, self.factor * weights)
    >>> Shrink().apply(Model.from_terms({("a", "b"): 2.0})).terms()
    {('a', 'b'): 1.0}
    """

    preserves: ClassVar[Preserves] = Preserves.NOTHING

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A pass that knows nothing of constraints must not lose them."""
        super().__init_subclass__(**keywords)
        if apply := vars(cls).get("apply"):

            @wraps(apply)
            def keeping(self: Pass, model: Model, *more: Any, **options: Any) -> Model:
                return keeping_constraints(self, model, apply(self, model, *more, **options))

            cls.apply = keeping  # type: ignore[method-assign]

    @abstractmethod
    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        """Rewrite a model.

        Parameters
        ----------
        model : Model
            It is left as it is.
        data : array_like of shape (rows, observed units), optional
            For the passes that learn from data.
        rng : int or numpy.random.Generator, optional
            The source of randomness.

        Returns
        -------
        Model

        Examples
        --------
        >>> from pgmbm import Model, passes
        >>> passes.AllFactors(2).apply(Model.from_terms({"a": 0, "b": 0, "c": 0}), rng=0).n_weights
        3
        """


def keeping_constraints(step: Any, before: Any, after: Any) -> Any:
    """What a pass made, with the constraints that it left behind; or an error that names one."""
    are_models = isinstance(before, Model) and isinstance(after, Model)
    if not are_models or len(after.linear) or not len(before.linear):
        return after
    if getattr(step, "preserves", None) is Preserves.OPTIMA:
        return after
    by = f"the pass {type(step).__name__}"
    return replace(after, linear=before.linear.moved(before.units, after.units, by))


MAX_BYTES = 2**31


def check_budget(what: str, count: int, order: int, remedy: str) -> None:
    """Refuse to make `count` weights that have `order` indices each, if they pass the limit."""
    if count * 8 * (order + 1) > MAX_BYTES:
        shown = f"{count:,}" if count < 10**15 else f"about 10^{math.log10(count):.0f}"
        raise BudgetError(
            f"{what} would make {shown} weights, which need more than the limit of "
            f"{MAX_BYTES / 2**30:g} GiB; {remedy}"
        )
