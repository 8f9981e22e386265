"""What training reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from pgmbm.ir.terms import Scope
from pgmbm.ir.views import Tabular

Ending: TypeAlias = Literal["epochs", "converged", "patience", "seconds"]


@dataclass(frozen=True)
class Epoch:
    """One entry of a `History`, with the settings of the epoch's last step.

    Attributes
    ----------
    gradient
        The largest entry of the penalised gradient in that step.
    log_likelihood
        In exact training, the mean over the epoch's rows, each before the step that it gave.
        Otherwise that of a sample of the training rows, where a check followed the epoch.
    log_likelihood_stderr, log_z
        At a check, the error of that score, which is 0 if it is exact, and the log Z behind it.
    valid_log_likelihood, valid_stderr
        Where the validation rows were scored after it. The error is 0 if that was exact.

    Examples
    --------
    >>> import pgmbm
    >>> epoch = pgmbm.compile(pgmbm.rbm(2, 1, rng=0)).fit([[0, 1]], method="cd")[-1]
    >>> epoch.number, epoch.learning_rate
    (10, 0.05)
    """

    number: int
    seconds: float
    learning_rate: float
    momentum: float
    k: int
    gradient: float
    log_likelihood: float | None
    n_weights: int
    valid_log_likelihood: float | None = None
    valid_stderr: float | None = None
    log_likelihood_stderr: float | None = None
    log_z: float | None = None


@dataclass(frozen=True)
class DataMatch:
    """How draws from the trained model compare with a sample of the training rows.

    Attributes
    ----------
    means, pairs
        Pearson's correlation between the two sides' means of the columns, and between their
        covariances of pairs of the 128 most varied columns. None where there is too little variety.
    components
        Along each of the data's leading principal axes, the earth mover's distance between the two
        sides, in standard deviations of the data. A lost cluster shows as about 1.
    n_samples
        How many independent draws the model's side is worth. With few, the match is rough.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0))
    >>> program.fit([[1, 1, 0], [0, 0, 0], [1, 0, 0]], rng=0).match.means > 0.9
    True
    """

    means: float | None
    pairs: float | None
    components: tuple[float, ...]
    n_samples: int


@dataclass(frozen=True)
class MomentCheck:
    """The gaps between clamped and free moments, in standard errors of the data's moments.

    Attributes
    ----------
    allowed_gap
        The gap that chance alone exceeds somewhere in 1 of 20 data sets.
    unmet, unmet_frozen
        The trained factors past `allowed_gap`, the worst first; and the frozen ones, with (x, x)
        for a sigma that was not learnt.
    unbounded
        Factors that can rule out a state which the data lacks, so that only the weight decay
        keeps their weights finite.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a",): 0.0}))
    >>> program.fit([[0], [1], [1]], method="exact", optimizer="lbfgs").moments.met
    True
    """

    largest_gap: float
    allowed_gap: float
    unmet: tuple[Scope, ...]
    unmet_frozen: tuple[Scope, ...]
    unbounded: tuple[Scope, ...]

    @property
    def met(self) -> bool:
        """Whether every trained factor is within `allowed_gap`."""
        return not self.unmet


@dataclass(frozen=True)
class History(Tabular, Sequence[Epoch]):
    """A sequence of epochs, and how the run ended. `Program.fit` returns it, and has an example.

    Attributes
    ----------
    stopped_by
        "epochs", "patience", "seconds", or "converged": within `tolerance`, or L-BFGS at its end.
    best_epoch
        The epoch whose weights were kept: the last, or with `patience` the best on validation.
        The default method keeps an earlier one if the last has fallen below it.
    moments
        After exact training, how well the data's moments are met.
    match
        After sampled training that kept its last weights, how well they match the data.
    backups
        The epochs after which the default method took up its best weights again, at half the rate.
    """

    epochs: tuple[Epoch, ...]
    backend: str
    stopped_by: Ending
    best_epoch: int
    moments: MomentCheck | None = None
    match: DataMatch | None = None
    backups: tuple[int, ...] = ()

    @property
    def converged(self) -> bool:
        """Whether that is what `stopped_by` says."""
        return self.stopped_by == "converged"

    @property
    def seconds(self) -> float:
        """The sum over the epochs, which leaves out setting up and validation."""
        return sum(epoch.seconds for epoch in self.epochs)

    def _records(self) -> Any:
        return list(map(vars, self.epochs))

    def _caption(self) -> str:
        return f"kept epoch {self.best_epoch:,} of {len(self):,}; stopped by: {self.stopped_by}"

    def __len__(self) -> int:
        return len(self.epochs)

    def __getitem__(self, index: Any) -> Any:
        return self.epochs[index]
