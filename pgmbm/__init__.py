"""A compiler for Boltzmann machines."""

from pgmbm.ir.errors import PgmbmError, PgmbmWarning
from pgmbm.ir.model import Model
from pgmbm.ir.units import State, Unit

__all__ = ["Model", "PgmbmError", "PgmbmWarning", "State", "Unit"]
