"""Training: an objective gives a gradient, and an optimiser follows it through a parameter map.

A call goes from `fit` to `loop` (epochs) to `learner` (steps), and from there to an objective.
"""

from pgmbm.train.contrastive_divergence import CD, PCD, JumpingPCD, MeanCD, TemperedPCD
from pgmbm.train.exact import ExactLikelihood
from pgmbm.train.monte_carlo import Annealing
from pgmbm.train.objective import Objective
from pgmbm.train.pairwise_pcd import PairwisePCD
from pgmbm.train.pseudolikelihood import Pseudolikelihood

METHODS: dict[str, type[Objective]] = {
    "auto": JumpingPCD,
    "cd": CD,
    "mean_cd": MeanCD,
    "pcd": PCD,
    "tempering": TemperedPCD,
    "annealing": Annealing,
    "exact": ExactLikelihood,
    "pseudolikelihood": Pseudolikelihood,
    "pairwise_pcd": PairwisePCD,
}
