"""Derive the renormalisation step of the 1-D Ising model by summing out every other spin."""

import sympy

from pgmbm import Model
from pgmbm.passes import Decimate

K = sympy.Symbol("K")
ring = Model.from_terms({(i, (i + 1) % 8): K for i in range(8)}, unit_type="spin")
coarse = Decimate(units=[1, 3, 5, 7]).apply(ring)

print("K' =", coarse.terms()[0, 2])
print("log Z gains", coarse.offset / 4, "for each spin removed")

# Every finite coupling flows to zero, so the chain has no phase transition.
coupling = 2.0
for step in range(1, 9):
    coupling = coarse.substitute({"K": coupling}).terms()[0, 2]
    print(f"step {step}: K = {coupling:.6f}")
