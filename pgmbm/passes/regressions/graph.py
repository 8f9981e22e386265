"""Choosing the parents of each column, so that exact sums stay cheap.

Fitting every candidate would take too long, so they are ranked by partial correlations between the
columns' features. An order of the columns is found by local search (Teyssier and Koller 2005). Then
links from earlier columns to later ones are added, the most useful first, while there is room.
"""

import math
from collections.abc import Sequence

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.gaps import GapElimination
from pgmbm.passes.regressions.features import Features

Parents = tuple[int, ...]

_WIDTH = 8
#: How many leading features of an ordered child and parent are compared.
_VIEWS = ((1, 1), (1, 4), (3, 1), (3, 3), (_WIDTH, _WIDTH))
_MOST_PARENTS, _MOST_JOINT_STATES, _MOST_UNITS_IN_A_STEP = 7, 2**16, 10
#: Of the entries that are allowed, those that the tables themselves may have, and any one of them.
_STORED_SHARE, _TABLE_SHARE = 0.5, 0.125
#: Of the entries that are allowed, those that a row with the table's usual gaps may take.
_ROW_SHARE = 0.006
_LEAST_GAIN, _MOST_REFUSALS = 0.5, 8
#: The search for an order moves a column this far at most.
_REACH, _SWEEPS = 12, 2


class Gains:
    """The nats over all rows, less the price of its coefficients, that one more parent brings."""

    def __init__(
        self, features: Sequence[Features], rows: Array, weights: Array, n_given: Array
    ) -> None:
        """`rows` are complete. `n_given` has the weight of those that gave each two columns."""
        self.n_states = np.array([len(each.shares) for each in features])
        self._n_given, count = n_given, len(features)
        self._is_ordered = np.array([each.trend is not None for each in features])
        self._gram, self._sizes = _gram(features, rows, weights)
        self._blocks = self._gram.reshape(count, _WIDTH, count * _WIDTH)
        self._own = np.einsum("iaib->iab", self._gram.reshape(count, _WIDTH, count, _WIDTH))
        self._known: dict[tuple[int, Parents], Array] = {}

    def __call__(self, child: int, parents: Parents) -> Array:
        """For every column, as the next parent."""
        if (key := (child, tuple(sorted(parents)))) not in self._known:
            self._known[key] = found = self._gains(*key)
            found[[child, *parents]] = 0
        return self._known[key]

    def _gains(self, child: int, parents: Parents) -> Array:
        own, cross = self._own, self._blocks[child]
        if parents:
            at = (np.array(parents)[:, None] * _WIDTH + np.arange(_WIDTH)).ravel()
            known = np.linalg.solve(np.linalg.cholesky(self._gram[np.ix_(at, at)]), self._gram[at])
            each = known.reshape(len(at), -1, _WIDTH).transpose(1, 2, 0)
            own, cross = own - each @ each.mT + 1e-9 * np.eye(_WIDTH), cross - each[child] @ known
        # Whitening by Cholesky factors keeps the leading features first.
        whitening = np.linalg.inv(np.linalg.cholesky(own))
        cross = (whitening[child] @ cross).reshape(_WIDTH, -1, _WIDTH).transpose(1, 0, 2)
        squares = np.cumsum((cross @ whitening.mT) ** 2, axis=2)

        heights, widths = np.array(_VIEWS).T
        widths = np.where(self._is_ordered[:, None], widths, _WIDTH)
        squares = np.take_along_axis(squares, widths[:, None] - 1, axis=2)
        freedom = np.where(self._is_ordered[:, None], widths, np.inf).clip(0, self._sizes[:, None])
        if self._is_ordered[child]:
            # Where the trend is nearly settled, the finer features only repeat it.
            first = squares[:, 0].clip(max=1 - 1e-6)
            finer = (squares[:, 1:] * (np.arange(1, _WIDTH)[:, None] < heights)).sum(axis=1)
            ratio = -np.log1p(-first) + own[child, 0, 0] * (1 - first) * finer
            freedom = freedom * np.minimum(heights, self._sizes[child])
        else:
            ratio, freedom = squares.sum(axis=1), freedom * self._sizes[child]
        # The evidence for a normal prior on the coefficients, at its best variance.
        excess = np.maximum(ratio * self._n_given[child, :, None] / freedom.clip(1), 1)
        return (freedom * (excess - 1 - np.log(excess)) / 2).max(axis=1)


def _gram(features: Sequence[Features], rows: Array, weights: Array) -> tuple[Array, Array]:
    """The covariance of `_WIDTH` whitened features a column, and how many each has in all."""
    from scipy.sparse import csr_array

    n_states = np.array([len(each.shares) for each in features])
    firsts, total = np.cumsum(n_states) - n_states, weights.sum()
    starts = np.arange(0, rows.size + 1, rows.shape[1])
    ones = csr_array(
        (np.repeat(np.sqrt(weights / total), rows.shape[1]), (rows + firsts).ravel(), starts),
        shape=(len(rows), n_states.sum()),
    )
    joint = (ones.T @ ones).toarray()
    shares = joint.diagonal().copy()
    joint -= np.outer(shares, shares)
    # A few more rows for each state keep rare labels from meeting by chance.
    scale = 1 / np.sqrt(shares + 3 / total)
    bases, sizes = np.zeros((len(joint), len(features), _WIDTH)), n_states - 1.0
    for column, (each, first) in enumerate(zip(features, firsts, strict=True)):
        own = slice(first, first + n_states[column])
        if each.trend is None:  # the contrasts of labels that say most about the other columns
            with_others = np.delete(scale[own, None] * joint[own] * scale, own, axis=1)
            found = scale[own, None] * np.linalg.eigh(with_others @ with_others.T)[1][:, ::-1]
        else:
            piles = np.eye(n_states[column])[:, np.flatnonzero(each.shares > 0.15)[:2]]
            found = np.hstack([each.trend[:, None], piles, each.values[:, 1:]])[:, :_WIDTH]
            spread = found.T @ joint[own, own] @ found
            spread += np.diag(1e-4 * spread.diagonal() + 1e-12)
            found = found @ np.linalg.inv(np.linalg.cholesky(spread)).T
        found = found[:, : min(_WIDTH, n_states[column] - 1)]
        bases[own, column, : found.shape[1]] = found
    flat = bases.reshape(len(joint), -1)
    gram = flat.T @ joint @ flat
    return gram + np.eye(len(gram)) * (2e-4 + 1 / total), sizes


class Search:
    """`entries` bounds the products of an exact log Z."""

    def __init__(self, gains: Gains, entries: int, gap_rates: Array) -> None:
        self._gains, self._entries, self._gap_rates = gains, entries, gap_rates
        self._n_states = gains.n_states
        self._price = 1 + np.log2(gains.n_states)

    def _next(self, child: int, parents: Parents, is_allowed: Array) -> tuple[float, int]:
        """The parent that gains most for its bits and that the child's table has room for."""
        joint = self._n_states * math.prod(self._n_states[list(parents)].tolist())
        fits = joint * self._n_states[child] <= _TABLE_SHARE * self._entries
        fits &= (joint <= _MOST_JOINT_STATES) & (len(parents) < _MOST_PARENTS)
        gains = self._gains(child, parents)
        best = int((gains * (fits & is_allowed & (gains > _LEAST_GAIN)) / self._price).argmax())
        is_useful = fits[best] and is_allowed[best] and gains[best] > _LEAST_GAIN
        return (gains[best], best) if is_useful else (0.0, -1)

    def _score(self, child: int, earlier: Sequence[int], most: int) -> float:
        is_allowed = np.zeros(len(self._n_states), bool)
        is_allowed[list(earlier)] = True
        total, parents = 0.0, Parents()
        while len(parents) < most and (found := self._next(child, parents, is_allowed))[1] >= 0:
            total, parents = total + found[0], (*parents, found[1])
        return total

    def order(self, start: list[int] | None = None) -> list[int]:
        """From the order in which a spanning tree grows, move each column to its best place."""
        count = len(self._n_states)
        pairs = np.array([self._gains(child, ()) for child in range(count)])
        order = list(start or [int(pairs.sum(axis=0).argmax())])
        while len(order) < count:
            best = pairs[:, order].max(axis=1)
            best[order] = -1
            order.append(int(best.argmax()))
        known: dict[tuple[int, frozenset[int]], float] = {}
        most, reach = (4, _REACH) if count <= 40 else (2, _REACH // 2)

        def score(child: int, earlier: list[int]) -> float:
            if (key := (child, frozenset(earlier))) not in known:
                known[key] = self._score(child, earlier, most)
            return known[key]

        for moved in order * _SWEEPS:
            at = order.index(moved)
            order.remove(moved)
            places = range(max(0, at - reach), min(count, at + reach + 1))
            passed, totals = 0.0, []
            for place in places:
                totals.append(passed + score(moved, order[:place]) + (place == at) * _LEAST_GAIN)
                for other in order[place : place + 1]:
                    passed += score(other, order[:place]) - score(other, [*order[:place], moved])
            order.insert(places[np.argmax(totals)], moved)
        return order

    def parents(self, order: list[int], most: int = _MOST_PARENTS) -> list[Parents]:
        rank = np.argsort(order)
        is_allowed = rank[:, None] > rank
        found, refusals = [Parents()] * len(order), np.zeros(len(order))
        offers = [self._next(child, (), is_allowed[child]) for child in range(len(order))]
        while max(offers)[0] > 0:
            child = int(np.argmax([gain / self._price[parent] for gain, parent in offers]))
            parent = offers[child][1]
            tried = [*found[:child], (*found[child], parent), *found[child + 1 :]]
            if self._has_room(tried):
                found = tried
            else:
                is_allowed[child, parent] = False
                refusals[child] += 1
            is_allowed[child] &= refusals[child] < _MOST_REFUSALS and len(found[child]) < most
            offers[child] = self._next(child, found[child], is_allowed[child])
        return found

    def _has_room(self, parents: list[Parents]) -> bool:
        scopes = [(*own, child) for child, own in enumerate(parents)]
        stored = sum(math.prod(self._n_states[list(scope)].tolist()) for scope in scopes)
        if stored > _STORED_SHARE * self._entries:
            return False
        steps = GapElimination(self._n_states, scopes)
        whole, usual = steps.entries(np.stack([np.ones(len(parents)), self._gap_rates]))
        is_quick = whole <= self._entries and usual <= _ROW_SHARE * self._entries
        return bool(is_quick and steps.width <= _MOST_UNITS_IN_A_STEP)
