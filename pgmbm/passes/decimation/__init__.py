"""Removing units exactly: Farguell, Gómez-Ramírez and Mazzanti 2006, for any order and type.

`Decimate.rewrite`, in `decimate`, puts the model's factors in a `Reduction` and then:

1. integrates out the Gaussian units (`gaussian`);
2. chooses rounds of discrete units that share no factor (`order`);
3. in each round, gathers each unit's factors into one table and sums over its states, in numbers
   (`discrete`) or in sympy expressions (`symbolic`);
4. turns the tables that are left into products, by `ir.factors.table_products`.

Each removal records how to draw its units again, and `Rewrite.lift` replays those in reverse.
"""

from pgmbm.passes.decimation.decimate import Decimate, is_decimatable, maximise_low_degree
from pgmbm.passes.decimation.reduction import Rewrite

__all__ = ["Decimate", "Rewrite", "is_decimatable", "maximise_low_degree"]
