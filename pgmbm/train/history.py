"""What training reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pgmbm.ir.terms import Scope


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
    #: Whether it stopped because the gradient was within `tolerance`, or L-BFGS could gain no more.
    converged: bool
    #: Exact training only.
    moments: MomentCheck | None = None

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)

    def __len__(self) -> int:
        return len(self.epochs)

    def __getitem__(self, index: Any) -> Any:
        return self.epochs[index]
