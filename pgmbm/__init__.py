"""A compiler for Boltzmann machines.

Names are imported when first used, so that importing the package and `--help` stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgmbm import passes
    from pgmbm.infer.estimate import Estimate
    from pgmbm.io.models.formats import save
    from pgmbm.ir.constraints import Constraint
    from pgmbm.ir.errors import BudgetError, CollapseError, PgmbmError, PgmbmWarning
    from pgmbm.ir.model import Model
    from pgmbm.ir.topology import topology_statistics
    from pgmbm.ir.units import State, Unit
    from pgmbm.lower.elimination.cost import Budget
    from pgmbm.machines import grbm, gxbm, rbm, stack, xbm
    from pgmbm.program import Program, compile
    from pgmbm.spec.fitting import fit
    from pgmbm.spec.run import run
    from pgmbm.spec.sweeps.run import sweep
    from pgmbm.tables.datasets import load_dataset
    from pgmbm.tables.estimates import fit_mean_field
    from pgmbm.tables.evidence import load_evidence
    from pgmbm.tables.models import from_columns, load

__all__ = [
    "Budget",
    "BudgetError",
    "CollapseError",
    "Constraint",
    "Estimate",
    "Model",
    "PgmbmError",
    "PgmbmWarning",
    "Program",
    "State",
    "Unit",
    "compile",
    "fit",
    "fit_mean_field",
    "from_columns",
    "grbm",
    "gxbm",
    "load",
    "load_dataset",
    "load_evidence",
    "passes",
    "rbm",
    "run",
    "save",
    "stack",
    "sweep",
    "topology_statistics",
    "xbm",
]

_HOMES = {
    "infer.estimate": ("Estimate",),
    "io.models.formats": ("save",),
    "ir.constraints": ("Constraint",),
    "ir.errors": ("BudgetError", "CollapseError", "PgmbmError", "PgmbmWarning"),
    "ir.model": ("Model",),
    "ir.topology": ("topology_statistics",),
    "ir.units": ("State", "Unit"),
    "lower.elimination.cost": ("Budget",),
    "machines": ("grbm", "gxbm", "rbm", "stack", "xbm"),
    "program": ("Program", "compile"),
    "spec.fitting": ("fit",),
    "spec.run": ("run",),
    "spec.sweeps.run": ("sweep",),
    "tables.datasets": ("load_dataset",),
    "tables.estimates": ("fit_mean_field",),
    "tables.models": ("from_columns", "load"),
    "tables.evidence": ("load_evidence",),
}


def __getattr__(name: str) -> Any:
    if name in ("passes", "interop", "report", "sequences"):
        return import_module(f"pgmbm.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("pgmbm")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"pgmbm.{home}"), name)
    raise AttributeError(f"module 'pgmbm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
