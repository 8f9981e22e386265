"""The names that specs know passes by, and the running of a list of passes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from pgmbm.ir.arguments import Seed, generator
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.verify import verify
from pgmbm.passes.base import keeping_constraints
from pgmbm.passes.basis import ToBinary, ToProducts, ToSpin, ToTables
from pgmbm.passes.codebook import Codebook
from pgmbm.passes.decimation import Decimate
from pgmbm.passes.gauge import ZeroSum
from pgmbm.passes.graph import Graph
from pgmbm.passes.hardware import ToOneHot, ToPairs, ToPenalties, ToQubo
from pgmbm.passes.neighborhoods import Neighborhoods
from pgmbm.passes.ordered import TieOrdered
from pgmbm.passes.prune import Prune
from pgmbm.passes.prune_by_effect import PruneByEffect
from pgmbm.passes.receptive_fields import ReceptiveFields
from pgmbm.passes.regressions import Regressions
from pgmbm.passes.stack import Stack
from pgmbm.passes.topology import AllFactors, Dense
from pgmbm.passes.tractable import Tractable
from pgmbm.passes.translations import TieTranslations
from pgmbm.passes.xbm import XBM, FixProb

PASSES: dict[str, type] = {
    "dense": Dense,
    "xbm": XBM,
    "fixprob": FixProb,
    "neighborhoods": Neighborhoods,
    "receptive_fields": ReceptiveFields,
    "tie_translations": TieTranslations,
    "tie_ordered": TieOrdered,
    "graph": Graph,
    "all_factors": AllFactors,
    "tractable": Tractable,
    "regressions": Regressions,
    "codebook": Codebook,
    "stack": Stack,
    "prune": Prune,
    "prune_by_effect": PruneByEffect,
    "decimate": Decimate,
    "to_spin": ToSpin,
    "to_binary": ToBinary,
    "to_tables": ToTables,
    "to_products": ToProducts,
    "zero_sum": ZeroSum,
    "to_one_hot": ToOneHot,
    "to_pairs": ToPairs,
    "to_penalties": ToPenalties,
    "to_qubo": ToQubo,
}


def register(name: str, cls: type) -> None:
    """Let specs that are run from this process name a pass of your own.

    Parameters
    ----------
    name : str
        Its key in a spec's list of passes.
    cls : type
        A dataclass with an `apply` method, such as a subclass of `Pass`. Its fields are the
        options.

    Examples
    --------
    >>> from pgmbm import passes
    >>> passes.register("dense", passes.XBM)
    Traceback (most recent call last):
    pgmbm.ir.errors.InvalidValueError: the name 'dense' is taken by Dense; choose another
    """
    if not isinstance(name, str) or not name:
        raise InvalidValueError(f"a pass is registered under a name, not under {name!r}")
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls) and hasattr(cls, "apply")):
        raise InvalidValueError(f"{name!r} must be a dataclass with an apply method, not {cls!r}")
    taken = PASSES.get(name, cls)
    # A notebook cell that is run again defines a new class of the same name.
    if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise InvalidValueError(f"the name {name!r} is taken by {taken.__name__}; choose another")
    PASSES[name] = cls


def run_passes(model: Model, passes: Iterable[Any], *, data: Any = None, rng: Seed = None) -> Model:
    """Apply the passes in order, with one generator for all, and verify each result."""
    if isinstance(passes, str) or not isinstance(passes, Iterable):
        raise InvalidValueError(f"passes must be a list, such as [Dense()], not {passes!r}")
    steps = list(passes)
    for step in steps:
        _check_is_pass(step)
    rng = generator(rng)
    for step in steps:
        name = type(step).__name__
        model = keeping_constraints(step, model, step.apply(model, data=data, rng=rng))
        if not isinstance(model, Model):
            raise InvalidValueError(f"{name}.apply returned {type(model).__name__}, not a Model")
        try:
            verify(model)
        except InvalidValueError as error:
            raise InvalidValueError(f"the pass {name} made an invalid model: {error}") from None
    return model


def _check_is_pass(step: Any) -> None:
    if isinstance(step, type):
        raise InvalidValueError(f"{step.__name__} is a class; give an instance: {step.__name__}()")
    if not callable(getattr(step, "apply", None)):
        raise InvalidValueError(f"a pass needs an apply method, and {step!r} has none")
