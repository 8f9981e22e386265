"""The pseudolikelihood of pairwise discrete models, by picking rows of weights by state.

A unit's field is a sum of one row of weights for each other unit. With q states that is q times
less work than a product of one-hot rows, and it vectorises over the q. `panels` lays the weights
out for it, and `kernels`, which needs numba, does the work.
"""
