"""What training reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from pgmbm.ir.terms import Scope

Ending: TypeAlias = Literal["epochs", "converged", "patience", "seconds"]


@dataclass(frozen=True)
class Epoch:
    number: int
    seconds: float
    learning_rate: float
    momentum: float
    k: int
    #: The largest entry of the penalised gradient in the epoch's last step.
    gradient: float
    #: Exact training only: the mean over the epoch's rows, each before the step that it gave.
    log_likelihood: float | None
    n_weights: int
    #: In epochs after which the validation rows were scored. The error is 0 if that was exact.
    valid_log_likelihood: float | None = None
    valid_stderr: float | None = None


@dataclass(frozen=True)
class MomentCheck:
    """The gaps between clamped and free moments, in standard errors of the data's moments."""

    largest_gap: float
    #: The gap that chance alone exceeds somewhere in 1 of 20 data sets.
    allowed_gap: float
    #: The trained factors past `allowed_gap`, the worst first.
    unmet: tuple[Scope, ...]
    #: The same for frozen factors, and (x, x) for a sigma that was not learnt. A factor frozen at
    #: weight 0 thus asks whether the model explains a moment that it does not hold.
    unmet_frozen: tuple[Scope, ...]
    #: Factors over units with a joint state that the data lacks and the model can rule out, so
    #: that only the weight decay keeps their weights finite.
    unbounded: tuple[Scope, ...]

    @property
    def met(self) -> bool:
        return not self.unmet


@dataclass(frozen=True)
class History(Sequence[Epoch]):
    """A sequence of epochs, and how the run ended."""

    epochs: tuple[Epoch, ...]
    backend: str
    #: What ended the run. "converged" is a gradient within `tolerance`, or L-BFGS at its end.
    stopped_by: Ending
    #: The epoch whose weights were kept: the last, or with `patience` the best on validation.
    best_epoch: int
    #: Exact training only.
    moments: MomentCheck | None = None

    @property
    def converged(self) -> bool:
        return self.stopped_by == "converged"

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)

    def __len__(self) -> int:
        return len(self.epochs)

    def __getitem__(self, index: Any) -> Any:
        return self.epochs[index]
