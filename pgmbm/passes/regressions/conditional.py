"""The probability of a column's state given its parents, as a table made of a few coefficients.

    log p(s | x) = b_s + features(x) W features(s) + bell(s | x) + rules(s, x) - log Z(x)

The bell is for an ordered column that its parents pin down: a Student's t along its trend, whose
centre and width are regressions on x. It gives sharp relations, which outliers cannot blur. A
rule all but forbids what breaks an exact relation with one parent. The rest is a multinomial
regression. Each block of coefficients has a normal prior, whose variance is
learnt from the evidence (MacKay 1992), so nothing needs held-out rows.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import distinct_rows
from pgmbm.ir.rows import row_chunks
from pgmbm.passes.regressions.features import Block, Features

#: The most features that the product of two parents' may have.
_MOST_PRODUCTS = 24
_PRODUCT_SPREAD = 0.2
#: A state with this share of the rows is a pile, and stands outside the bell.
_PILE = 0.15
_FEWEST_BELL_STATES, _LEAST_EXPLAINED = 6, 0.4
_DEGREES = np.array([3.0, 5.0, 8.0, 15.0, 40.0])
_STEPS = 15
#: A rule may be broken this share of the times that chance would, and must be borne out so often.
_SLIPS, _FEWEST_REPEATS = 0.03, 20


class Conditional:
    """`fit` goes on from its last result, so later rounds of EM are quick."""

    def __init__(
        self, child: Features, parents: Sequence[Features], pairs: Sequence[Array]
    ) -> None:
        """`pairs` are each parent's counts against the child, in the rows that give both."""
        self._child, self._parents, self._rules = child, parents, list(map(_rule, pairs))
        self._pairs = [
            (i, j)
            for (i, a), (j, b) in combinations(enumerate(parents), 2)
            if a.blocks[0].values.shape[1] * b.blocks[0].values.shape[1] <= _MOST_PRODUCTS
        ]
        blocks = self._blocks(np.zeros((1, len(parents)), np.int64))
        self._inputs, self._outputs = _members(blocks), _members(child.blocks)
        self._spreads = np.array([block.spread for block in blocks])
        self._guess = np.outer(self._spreads, [block.spread for block in child.blocks]) ** 2
        self._variances, self._basis = self._guess, child.values
        self._weights = np.zeros((len(self._inputs), len(self._outputs)))
        self._biases = np.log(child.shares)
        self._bell: _Bell | None = None
        self._is_new = True

    def _blocks(self, states: Array) -> list[Block]:
        """For (rows, parents) states: each parent's features, and products of the first ones."""
        found, firsts = [], []
        for parent, own in zip(self._parents, states.T, strict=True):
            found += [Block(values[own], spread) for values, spread in parent.blocks]
            firsts.append(found[-len(parent.blocks)].values)
        for i, j in self._pairs:
            products = firsts[i][:, :, None] * firsts[j][:, None]
            found.append(Block(products.reshape(len(states), -1), _PRODUCT_SPREAD))
        return found

    def _design(self, states: Array) -> Array:
        return np.hstack([block.values for block in self._blocks(states)])

    def fit(self, parents: Array, child: Array, weights: Array) -> None:
        """From (rows, parents) and (rows,) states."""
        n_states = len(self._child.shares)
        if not self._parents:
            counts = np.bincount(child, weights, n_states) + 0.1 + self._child.shares
            self._biases = np.log(counts)
            return
        distinct, which = distinct_rows(parents)
        design = self._design(distinct)
        counts = np.bincount(which * n_states + child, weights, len(distinct) * n_states)
        counts = counts.reshape(-1, n_states)
        if self._is_new:
            self._bell = _Bell.if_useful(self._child, design, counts, self._inputs, self._spreads)
        if self._bell is not None:
            self._bell.fit(design, counts)
            if self._is_new:
                self._biases = np.where(self._bell.is_inside, 0.0, self._biases)
        offsets = self._offsets(distinct, design)
        for _ in range(4 if self._is_new else 1):
            self._improve(design, counts, offsets)
        self._is_new = False

    def _offsets(self, states: Array, design: Array) -> Array:
        found = np.zeros(1) if self._bell is None else self._bell.log_shares(design)
        return sum(
            (r[own] for r, own in zip(self._rules, states.T, strict=True) if r is not None), found
        )

    def _improve(self, design: Array, counts: Array, offsets: Array) -> None:
        """Some steps of L-BFGS on the coefficients, scaled by their curvature; then the priors."""
        from scipy.optimize import minimize

        basis, shares, totals = self._basis, self._child.shares, counts.sum(axis=1, keepdims=True)
        precision = 1 / self._variances[np.ix_(self._inputs, self._outputs)]
        # A weak prior keeps the bias of a state that never occurs finite.
        anchor = np.log(shares) if self._bell is None else self._biases * ~self._bell.is_inside
        stiffness = 0.3

        def probabilities(biases: Array, weights: Array) -> tuple[Array, Array]:
            logits = design @ weights @ basis.T + biases + offsets
            logits -= logits.max(axis=1, keepdims=True)
            found = np.exp(logits)
            total = found.sum(axis=1, keepdims=True)
            return found / total, np.vdot(counts, logits) - np.vdot(totals, np.log(total))

        def curvatures() -> tuple[Array, Array]:
            found = probabilities(self._biases, self._weights)[0]
            variance = np.maximum(found @ basis**2 - (found @ basis) ** 2, 0)
            return totals[:, 0] @ (found * (1 - found)), (design**2 * totals).T @ variance

        of_biases, of_weights = curvatures()
        scale = np.append(of_biases + stiffness, of_weights + precision) ** -0.5

        def unpacked(scaled: Array) -> tuple[Array, Array]:
            biases, weights = np.split(scaled * scale, [len(shares)])
            return biases, weights.reshape(precision.shape)

        def loss(scaled: Array) -> tuple[float, Array]:
            biases, weights = unpacked(scaled)
            found, log_likelihood = probabilities(biases, weights)
            errors, pull = found * totals - counts, stiffness * (biases - anchor)
            by_weights = design.T @ (errors @ basis) + precision * weights
            penalty = np.vdot(precision * weights, weights) + pull @ (biases - anchor)
            gradient = np.append(errors.sum(axis=0) + pull, by_weights)
            return penalty / 2 - log_likelihood, gradient * scale

        start = np.append(self._biases, self._weights) / scale
        best = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _STEPS})
        self._biases, self._weights = unpacked(best.x)
        of_weights = curvatures()[1]
        by_input, by_output = (
            np.eye(each.max() + 1)[each] for each in (self._inputs, self._outputs)
        )
        learnt = by_input.T @ (of_weights / (of_weights + precision)) @ by_output
        self._variances = _variance(by_input.T @ self._weights**2 @ by_output, learnt, self._guess)

    def table(self) -> Array:
        """Log-probabilities, with an axis for each parent and the last for the child."""
        from scipy.special import log_softmax

        shape = [len(each.shares) for each in self._parents]
        if not shape:
            return log_softmax(self._biases)
        states = np.indices(shape).reshape(len(shape), -1).T
        found = np.empty((len(states), len(self._biases)))
        for some in row_chunks(len(states), 4 * len(self._inputs)):
            design = self._design(states[some])
            logits = design @ self._weights @ self._basis.T + self._biases
            found[some] = log_softmax(logits + self._offsets(states[some], design), axis=1)
        return found.reshape(*shape, -1)


def _rule(counts: Array) -> Array | None:
    """Log-weights against the pairs that a function from one side to the other leaves out."""
    total = counts.sum()
    for axis in (1, 0):
        slips = total - counts.max(axis=axis).sum()
        by_chance = total - counts.sum(axis=1 - axis).max()
        repeats = by_chance - np.count_nonzero(counts.sum(axis=axis))
        if repeats >= _FEWEST_REPEATS and slips <= _SLIPS * repeats:
            return np.where(
                counts == counts.max(axis, keepdims=True), 0, np.log((slips + 0.02) / total)
            )
    return None


def _members(blocks: Sequence[Block]) -> Array:
    """The block of each feature."""
    return np.repeat(np.arange(len(blocks)), [block.values.shape[1] for block in blocks])


def _variance(squares: Array, learnt: Array, guess: Array) -> Array:
    """A block's sum of squares over the coefficients that the data settles, and one guessed."""
    return (squares + 0.25 * guess) / (learnt + 1)


class _Ridge:
    """A weighted linear regression with a free intercept, and a learnt prior for each block."""

    def __init__(self, blocks: Array, guess: Array) -> None:
        self._blocks, self._guess, self._variances = blocks, guess, guess
        self._intercept, self._slopes = 0.0, np.zeros(len(blocks))

    def __call__(self, design: Array) -> Array:
        return design @ self._slopes + self._intercept

    def fit(self, design: Array, targets: Array, precisions: Array, unit: float = 1.0) -> Array:
        """The guesses are multiples of `unit`. Gives the variance of each fitted value."""
        centre, mean = (each.T @ precisions / precisions.sum() for each in (design, targets))
        centred, prior = design - centre, 1 / self._variances[self._blocks]
        weighted = centred.T * precisions
        covariance = np.linalg.inv(weighted @ centred + np.diag(prior))
        self._slopes = covariance @ (weighted @ (targets - mean))
        self._intercept = mean - centre @ self._slopes
        learnt = np.bincount(self._blocks, (1 - prior * covariance.diagonal()).clip(0, 1))
        squares = np.bincount(self._blocks, self._slopes**2)
        self._variances = _variance(squares, learnt, self._guess * unit)
        return ((centred @ covariance) * centred).sum(axis=1)


class _Bell:
    """A Student's t over the ordered states that are no piles."""

    def __init__(self, child: Features, blocks: Array, spreads: Array) -> None:
        assert child.trend is not None
        self.is_inside = child.shares < max(_PILE, 2.5 / len(child.shares))
        self._levels = child.trend[self.is_inside]
        ranks = np.argsort(np.argsort(self._levels))
        self._widths = np.gradient(np.sort(self._levels))[ranks].clip(min=1e-6)
        self._centre, self._log_variance = (
            _Ridge(blocks, spreads**2),
            _Ridge(blocks, spreads**2 / 9),
        )
        self._degrees, self._range = _DEGREES[-1], (0.0, 0.0)
        self._is_new = True

    @classmethod
    def if_useful(
        cls, child: Features, design: Array, counts: Array, blocks: Array, spreads: Array
    ) -> "_Bell | None":
        if child.trend is None or len(child.trend) < _FEWEST_BELL_STATES:
            return None
        bell = cls(child, blocks, spreads)
        inside = counts[:, bell.is_inside]
        if (inside.sum(axis=0) > 0).sum() < _FEWEST_BELL_STATES - 1:
            return None
        shares = inside.sum(axis=0) / inside.sum()
        before = shares @ (bell._levels - shares @ bell._levels) ** 2
        bell.fit(design, counts)
        errors = bell._levels - bell._centre(design)[:, None]
        return (
            bell
            if np.vdot(inside, errors**2) < (1 - _LEAST_EXPLAINED) * before * inside.sum()
            else None
        )

    def _variances(self, design: Array) -> Array:
        return np.exp(self._log_variance(design).clip(*self._range))

    def fit(self, design: Array, counts: Array) -> None:
        """By reweighting: a row far from the centre counts less, both there and for the width."""
        from scipy.special import gammaln

        row, state = np.nonzero(counts[:, self.is_inside])
        weights, targets = counts[:, self.is_inside][row, state], self._levels[state]
        # Without this floor, a level that follows exactly would get a bell of no width.
        floor = (self._widths[state] / 10) ** 2

        def pooled(values: Array, precisions: Array) -> tuple[Array, Array]:
            totals = np.bincount(row, precisions, len(design))
            return np.bincount(row, precisions * values, len(design)) / totals.clip(1e-300), totals

        for _ in range(6 if self._is_new else 2):
            variances, degrees = self._variances(design)[row], self._degrees
            squares = (targets - self._centre(design)[row]) ** 2
            trust = weights * (degrees + 1) / (degrees + squares / variances)
            usual = float(np.average(variances, weights=weights))
            doubt = self._centre.fit(design, *pooled(targets, trust / variances), usual)
            squares = (targets - self._centre(design)[row]) ** 2 + doubt[row] + floor
            if self._is_new:
                variances = np.full(len(row), np.average(squares, weights=weights))
            # A step of Fisher scoring for the log variance.
            ratios, information = squares / variances, degrees / (degrees + 3) / 2
            slopes = ((degrees + 1) * ratios / (degrees + ratios) - 1) / 2
            aims = np.log(variances) + slopes / information
            self._log_variance.fit(design, *pooled(aims, weights * information))
            fitted = self._log_variance(design)[row]
            self._range, self._is_new = (fitted.min(), fitted.max()), False
            ratios, each = squares / np.exp(fitted), _DEGREES[:, None]
            logs = gammaln((each + 1) / 2) - gammaln(each / 2) - np.log(each) / 2
            self._degrees = _DEGREES[
                ((logs - (each + 1) / 2 * np.log1p(ratios / each)) @ weights).argmax()
            ]

    def log_shares(self, design: Array) -> Array:
        """(rows, states): the bell's probabilities, and 0 for a pile."""
        ratios = (self._levels - self._centre(design)[:, None]) ** 2
        ratios /= self._degrees * self._variances(design)[:, None]
        logs = np.log(self._widths) - (self._degrees + 1) / 2 * np.log1p(ratios)
        logs -= logs.max(axis=1, keepdims=True)
        found = np.zeros((len(design), len(self.is_inside)))
        found[:, self.is_inside] = logs - np.log(np.exp(logs).sum(axis=1, keepdims=True))
        return found
