"""The one representation of every Boltzmann machine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np

from pgmbm.ir import expressions, graphs, printer, terms, ties
from pgmbm.ir.arguments import Array, mapping, positive, whole
from pgmbm.ir.constraints import NONE, Constraint, Linear
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.factors import Factors, canonical, rows_in
from pgmbm.ir.parameters import energies
from pgmbm.ir.terms import Scope
from pgmbm.ir.units import Label, Unit, Units
from pgmbm.ir.verify import verify


class Opaque:
    """A note that belongs to a layer above. The IR carries it, and files store it."""

    def to_data(self) -> Mapping[str, Any]:
        """Its content, as JSON data."""
        raise NotImplementedError

    def verify(self, units: Units) -> None:
        """Raise an `InvalidValueError` if it cannot describe these units."""

    def state_names(self, label: Label) -> list[Any] | None:
        """What it calls a unit's states, for printing."""
        return None

    def levels(self, label: Label) -> Array | None:
        """The number that each of a unit's states stands for, if they are in order."""
        return None


@dataclass(frozen=True)
class Stored(Opaque):
    """A note as a file held it, which its owner has yet to read."""

    data: Mapping[str, Any]

    def to_data(self) -> Mapping[str, Any]:
        return self.data


@dataclass(frozen=True)
class Notes:
    """Saved with a model, but not compared."""

    #: The one temperature at which a decimated model stands for its original.
    decimated_at: Any = None
    #: Mean and variance of each slot in the training data: where AIS starts. NaN if hidden, except
    #: in a layer of bits that are mostly off.
    base_rates: Array | None = None
    #: For a model read from a problem file: (name, scale, shift) of scale * energy + shift.
    objective: tuple[str, float, float] | None = None
    #: For a model of a table's own columns: how their labels and scales become units' values.
    encoding: Opaque | None = None
    #: (slots, clusters) means of large clusters of the training data, NaN if hidden: where the
    #: search for modes starts.
    modes: Array | None = None
    #: Which weights training moves together, as functions of a few symbols.
    ties: ties.Ties | None = None

    def by_slot(self, change: Callable[[Array], Array]) -> Notes:
        """With `change` made to each note that has a row for each slot."""
        rates, modes = (None if x is None else change(x) for x in (self.base_rates, self.modes))
        return replace(self, base_rates=rates, modes=modes)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An immutable hypergraph of typed units and weighted factors.

    E(x) = -(offset + sum_f w_f prod_{i in f} x_i + tables) + sum_gaussian x_i^2 / (2 sigma_i^2),
    plus the cost of any `constraints` that x breaks, and p(x) = exp(-E(x) / T) / Z. Build one with
    `from_terms` or `from_graph`.

    Attributes
    ----------
    units : Mapping[label, Unit]
        Every unit, in the order of the columns of a state.
    offset : float or sympy expression
        The constant in -E.

    Examples
    --------
    >>> from pgmbm import Model
    >>> model = Model.from_terms({("a", "b"): 2.0, "a": -0.5})
    >>> model
    <Model: 2 units, 1 weights>
    >>> model.energy({"a": 1, "b": 1})
    -1.5
    """

    units: Units
    offset: Any
    products: Mapping[int, Factors]
    table_groups: tuple[Factors, ...]
    notes: Notes = field(default_factory=Notes)
    linear: Linear = field(default_factory=lambda: NONE)

    @classmethod
    def from_terms(
        cls,
        terms: Mapping[Any, Any],
        *,
        unit_type: str = "binary",
        units: Mapping[Label, Unit] | None = None,
        tables: Mapping[Any, Any] | None = None,
        frozen: Iterable[Any] = (),
        constraints: Mapping[Label, Constraint] | None = None,
    ) -> Model:
        """Build a model from the weights of products of units.

        Parameters
        ----------
        terms : mapping
            {labels: weight}. A lone label is a bias, and () is the offset. A categorical unit
            enters as a `State`. A weight is a number or a sympy expression.
        unit_type : str
            The type of the labels that `units` lacks, which are visible.
        units : Mapping[label, Unit], optional
            Units of other types or roles. They come first, in this order.
        tables : mapping, optional
            {labels: log-weights}, an array with an axis for each label. -inf forbids a state.
        frozen : iterable
            Keys of `terms` or `tables` that training leaves alone.
        constraints : mapping, optional
            {name: Constraint}, each on a sum of any number of units.

        Returns
        -------
        Model
            Verified, and with repeated terms added up.

        Examples
        --------
        >>> from pgmbm import Model
        >>> model = Model.from_terms({("s", "t", "u"): 1.0}, unit_type="spin")
        >>> model.energy([1, -1, -1])
        -1.0
        """
        return _from_terms(terms, Unit(unit_type), units, tables, frozen, constraints)

    @classmethod
    def from_graph(
        cls, graph: Any, *, unit_type: str = "binary", hidden: Iterable[Label] = ()
    ) -> Model:
        """Build a model from a networkx or igraph graph.

        Parameters
        ----------
        graph : networkx.Graph or igraph.Graph
            A node for each unit, with an optional `bias`, and edges with an optional `weight`. Both
            default to 0. A factor graph from `to_networkx` or `to_igraph` is read back whole.
        unit_type : str
            The type of the nodes that have no attribute `type`.
        hidden : iterable of labels
            The nodes to make hidden units.

        Returns
        -------
        Model

        Examples
        --------
        >>> import networkx
        >>> from pgmbm import Model
        >>> Model.from_graph(networkx.cycle_graph(5), unit_type="spin", hidden=[0]).hidden_labels
        (0,)
        """
        return assemble(*graphs.read(graph, unit_type, hidden))

    @property
    def labels(self) -> tuple[Label, ...]:
        """The labels of all units, in the order of the columns of a state."""
        return self.units.labels

    @property
    def observed_labels(self) -> tuple[Label, ...]:
        """Inputs and visible units: the columns of data."""
        return self.units.take(self.units.observed).labels

    @property
    def hidden_labels(self) -> tuple[Label, ...]:
        """The labels of the hidden units, in order."""
        return self.units.take(self.units.hidden).labels

    @property
    def encoding(self) -> Any:
        """How a table's cells become units' values, or None. See `from_columns`."""
        return self.notes.encoding

    def without_encoding(self) -> Model:
        """The same model, which takes and gives its units' values and not a table's cells.

        Returns
        -------
        Model

        Examples
        --------
        >>> import pgmbm
        >>> model = pgmbm.from_columns({"smoker": ["yes", "no", "no"]})
        >>> model.without_encoding().encoding is None
        True
        """
        return replace(self, notes=replace(self.notes, encoding=None))

    @property
    def factor_groups(self) -> tuple[Factors, ...]:
        """Products by rising order, then tables."""
        return (*self.products.values(), *self.table_groups)

    @property
    def n_units(self) -> int:
        """The number of units of every role."""
        return len(self.units)

    @property
    def n_weights(self) -> int:
        """Products of two or more units, and every entry of the tables over two or more."""
        return sum(group.weights.size for group in self.factor_groups if group.order > 1)

    @property
    def n_parameters(self) -> int:
        """`n_weights` and the biases."""
        return sum(group.weights.size for group in self.factor_groups)

    @property
    def symbols(self) -> list[str]:
        """The names of the symbols that `substitute` has yet to bind."""
        weights = [group.weights for group in self.factor_groups]
        return expressions.symbol_names([np.asarray(self.offset), *weights])

    @property
    def tied(self) -> dict[str, float]:
        """{symbol: value} behind the tied weights: as `fit` learnt it, or a pass tied it."""
        found = ties.current(self)
        return {} if found is None else dict(zip(found.names, found.values.tolist(), strict=True))

    def untied(self) -> Model:
        """The same model, in which every weight learns on its own.

        Returns
        -------
        Model

        Examples
        --------
        >>> from pgmbm import Model, passes
        >>> chain = Model.from_terms({(0, 1): 1.0, (1, 2): 2.0})
        >>> passes.TieTranslations(shape=[3]).apply(chain).untied().tied
        {}
        """
        return replace(self, notes=replace(self.notes, ties=None))

    @property
    def tables(self) -> dict[Scope, Array]:
        """{labels: log-table}, with labels and axes in unit order."""
        return {
            scope: table
            for group in self.table_groups
            for scope, table in zip(
                terms.table_scopes(self.units, group.index), group.weights, strict=True
            )
        }

    @property
    def constraints(self) -> dict[Label, Constraint]:
        """{name: Constraint}, for the limits on sums of units."""
        return self.linear.spelt_out(self.units)

    def with_constraints(self, constraints: Mapping[Label, Constraint]) -> Model:
        """A model with these constraints, in place of any that it had.

        Parameters
        ----------
        constraints : mapping
            {name: Constraint}. To add some, give `model.constraints | more`.

        Returns
        -------
        Model

        Examples
        --------
        >>> from pgmbm import Constraint, Model
        >>> model = Model.from_terms({"a": 1, "b": 2})
        >>> model.with_constraints({"one": Constraint(["a", "b"], at_most=1)}).energy([1, 1])
        inf
        """
        linear = Linear.stated(self.units, _checked_constraints(constraints))
        linear.verify(self.units)
        return replace(self, linear=linear)

    def named(self, state: Any) -> dict[Label, Any]:
        """One state of all units, by label.

        Parameters
        ----------
        state : array_like of shape (n_units,)
            Such as `map` and `anneal` give.

        Returns
        -------
        dict
            {label: the unit's value, or the name of its state if it has one}

        Examples
        --------
        >>> from pgmbm import Model, Unit
        >>> light = Unit("categorical", names=["red", "green"])
        >>> Model.from_terms({"go": 1}, units={"light": light}).named([1, 0])
        {'light': 'green', 'go': 0}
        """
        rows, _ = full_states(self.units, state)
        if len(rows) != 1:
            raise InvalidValueError(f"named takes one state, not {len(rows)}")
        pairs = zip(rows[0].tolist(), self.units.is_real.tolist(), strict=True)
        values: list[Any] = [value if is_real else int(value) for value, is_real in pairs]
        for index, names in self.units.named.items():
            values[index] = names[values[index]]
        return dict(zip(self.labels, values, strict=True))

    @property
    def frozen(self) -> list[Scope]:
        """The keys of the terms and tables that training leaves alone."""
        scopes: list[Scope] = []
        for group in self.products.values():
            scopes += terms.product_scopes(self.units, group.index[group.frozen])
        for group in self.table_groups:
            scopes += terms.table_scopes(self.units, group.index[group.frozen])
        return scopes

    def terms(self) -> dict[Scope, Any]:
        """The weight of every product.

        Returns
        -------
        dict
            {labels: weight}, with labels in unit order. () is the offset, unless that is zero.

        Examples
        --------
        >>> from pgmbm import Model
        >>> Model.from_terms({"a": 1.0, ("b", "a"): 2.0}).terms()
        {('a',): 1.0, ('a', 'b'): 2.0}
        """
        found: dict[Scope, Any] = {} if self.offset == 0 else {(): self.offset}
        for group in self.products.values():
            scopes = terms.product_scopes(self.units, group.index)
            found.update(zip(scopes, group.weights.tolist(), strict=True))
        return found

    def factors(self, order: int) -> tuple[Array, Array]:
        """The products of one order, as read-only arrays.

        Parameters
        ----------
        order : int
            The number of units in a product: 1 for biases, 2 for pairs.

        Returns
        -------
        index : ndarray of shape (n, order)
            Slots. They are the units' positions, unless a categorical unit takes one for each
            state.
        weights : ndarray of shape (n,)

        Examples
        --------
        >>> from pgmbm import Model
        >>> Model.from_terms({("a", "b"): 2.0, ("b", "c"): -1.0}).factors(2)
        (array([[0, 1],
               [1, 2]]), array([ 2., -1.]))
        """
        if whole("order", order, minimum=0) not in self.products:
            return np.empty((0, order), np.int64), np.empty(0)
        return self.products[order].index, self.products[order].weights

    def with_factors(self, index: Any, weights: Any, *, frozen: Any = None) -> Model:
        """A model in which these are the products of their order; other orders are kept.

        Parameters
        ----------
        index : array_like of shape (n, order)
            Slots, as `factors` gives them. Repeated rows add up.
        weights : array_like of shape (n,), or a number
        frozen : array_like of shape (n,), or a bool, optional
            Which of them training leaves alone. By default, those that were frozen.

        Returns
        -------
        Model

        Examples
        --------
        >>> from pgmbm import Model
        >>> model = Model.from_terms({("a", "b"): 2.0})
        >>> index, weights = model.factors(2)
        >>> model.with_factors(index, weights / 2).terms()
        {('a', 'b'): 1.0}
        """
        group = Factors.of(index, weights, False if frozen is None else frozen)
        products = dict(self.products)
        old = products.pop(group.order, None)
        if frozen is None and old is not None and old.frozen.any():
            group = replace(group, frozen=rows_in(group.index, old.index[old.frozen]))
        groups = [*products.values(), group]
        return assemble(self.units, groups, self.table_groups, self.offset, self.notes, self.linear)

    def substitute(self, values: Mapping[Any, Any]) -> Model:
        """Bind symbols in the weights.

        Parameters
        ----------
        values : mapping
            {name or symbol: number or expression}. Symbols that are not named stay.

        Returns
        -------
        Model

        Examples
        --------
        >>> import sympy
        >>> from pgmbm import Model
        >>> Model.from_terms({("a", "b"): 2 * sympy.Symbol("J")}).substitute({"J": 0.25}).terms()
        {('a', 'b'): 0.5}
        """
        known, values = self.symbols, mapping("the values of symbols", values)
        named = {one_of("symbol", str(name), known): value for name, value in values.items()}

        def bind(groups: Iterable[Factors]) -> list[Factors]:
            return [g.with_weights(expressions.substitute(g.weights, named)) for g in groups]

        offset = expressions.substitute(np.asarray(self.offset), named).item()
        notes = self.notes
        if notes.decimated_at is not None:
            temperature = expressions.substitute(np.asarray(notes.decimated_at), named).item()
            if isinstance(temperature, float):
                positive("the temperature of the decimation", temperature)
            notes = replace(notes, decimated_at=temperature)
        products, tables = bind(self.products.values()), bind(self.table_groups)
        return assemble(self.units, products, tables, offset, notes, self.linear)

    def energy(self, states: Any) -> Any:
        """The energy E of states of all units, hidden ones included.

        Parameters
        ----------
        states : array_like of shape (rows, n_units) or (n_units,), or a mapping
            Columns follow `labels`. A DataFrame or {label: value} is matched by name.

        Returns
        -------
        ndarray of shape (rows,), or float
            A float for a single state.

        Examples
        --------
        >>> from pgmbm import Model
        >>> Model.from_terms({("a", "b"): 2.0}).energy([[0, 1], [1, 1]])
        array([ 0., -2.])
        """
        require_numeric(self)
        rows, is_single = full_states(self.units, states)
        found = energies(self, rows)
        return float(found[0]) if is_single else found

    def to_networkx(self, view: str = "factor") -> Any:
        """The model as a networkx graph.

        Parameters
        ----------
        view : {"factor", "primal"}
            A factor graph has a node for each unit and for each factor, and `from_graph` reads it
            back whole. The primal graph joins the units that share a factor.

        Returns
        -------
        networkx.Graph

        Examples
        --------
        >>> from pgmbm import Model
        >>> Model.from_terms({("a", "b"): 2.0}).to_networkx("primal").edges["a", "b"]
        {'weight': 2.0}
        """
        refuse_constraints("a graph", self)
        return graphs.to_networkx(self, view)

    def to_igraph(self, view: str = "factor") -> Any:
        """The model as an igraph graph, whose vertices have the labels as `name`.

        Parameters
        ----------
        view : {"factor", "primal"}
            A factor graph has a node for each unit and for each factor, and `from_graph` reads it
            back whole. The primal graph joins the units that share a factor.

        Returns
        -------
        igraph.Graph

        Examples
        --------
        >>> from pgmbm import Model
        >>> Model.from_terms({("a", "b", "c"): 1.0}).to_igraph().vs["kind"]
        ['unit', 'unit', 'unit', 'product']
        """
        refuse_constraints("a graph", self)
        return graphs.to_igraph(self, view)

    def save(self, path: str | PathLike[str], format: str | None = None) -> None:
        """Write the model to a file, atomically.

        Parameters
        ----------
        path : str or path
            The file to write, under exactly this name.
        format : {"npz", "uai", "qubo", "coo", "coo-spin", "coo-binary"}, optional
            By default the one that the extension names, or npz if there is no extension. Only npz
            keeps everything; the others keep every energy, or refuse.

        Examples
        --------
        >>> import tempfile
        >>> import pgmbm
        >>> model = pgmbm.rbm(3, 2, rng=0)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/model.npz")
        ...     pgmbm.load(f"{folder}/model.npz") == model
        True
        """
        import pgmbm  # the IR knows no format, so this is only a spelling of the public function

        pgmbm.save(self, path, format)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Model):
            return NotImplemented
        mine, theirs = self.factor_groups, other.factor_groups
        return (
            self.units == other.units
            and self.offset == other.offset
            and self.linear == other.linear
            and (list(self.products), len(mine)) == (list(other.products), len(theirs))
            and all(
                np.array_equal(a.index, b.index) and np.array_equal(a.weights, b.weights)
                for a, b in zip(mine, theirs, strict=True)
            )
        )

    def __repr__(self) -> str:
        more = f", {len(self.linear):,} constraints" if len(self.linear) else ""
        return f"<Model: {self.n_units:,} units, {self.n_weights:,} weights{more}>"

    def __str__(self) -> str:
        return printer.format_model(self)

    def _repr_html_(self) -> str:
        return printer.format_html(self)


def assemble(
    units: Units,
    products: Iterable[Factors] = (),
    tables: Iterable[Factors] = (),
    offset: Any = 0.0,
    notes: Notes | None = None,
    linear: Linear = NONE,
) -> Model:
    """Make a verified model from factor groups in any order and with any repeats."""
    constant, merged_products, merged_tables = canonical(units, products, tables)
    offset = expressions.as_weights(offset + constant).item()
    model = Model(units, offset, merged_products, merged_tables, notes or Notes(), linear)
    verify(model)
    return model


def tabulated(model: Model, remedy: str = "anneal needs no tables") -> Model:
    """The same energies, with each constraint as a table: a `BudgetError` if one is too wide."""
    if not len(model.linear):
        return model
    tables = [*model.table_groups, *model.linear.tables(model.units, remedy)]
    return assemble(model.units, model.products.values(), tables, model.offset, model.notes)


def refuse_constraints(what: str, model: Model, remedy: str = "") -> None:
    if len(model.linear):
        remedy = remedy or "state it as a table with -inf, or drop it by with_constraints({})"
        raise InvalidValueError(
            f"{what} cannot keep the constraint {model.linear.names[0]!r}; {remedy}"
        )


def require_model(function: str, model: object) -> None:
    if not isinstance(model, Model):
        raise InvalidValueError(
            f"{function} takes a Model, such as program.model, not {type(model).__name__}"
        )


def require_numeric(model: Model) -> None:
    if names := model.symbols:
        raise InvalidValueError(
            f"the model has unbound symbols ({', '.join(names)}); give them values with "
            f"substitute or --param {names[0]}=1, or learn them with fit"
        )


def _checked_constraints(given: Any) -> Mapping[Label, Constraint]:
    for name, each in mapping("constraints", given).items():
        if not isinstance(each, Constraint):
            raise InvalidValueError(f"the constraint {name!r} must be a Constraint, not {each!r}")
    return given or {}


def _from_terms(
    weights: Any, default: Unit, given: Any, tables: Any, frozen: Any, constraints: Any
) -> Model:
    weights, given = mapping("terms", weights), mapping("units", given)
    tables, constraints = mapping("tables", tables), _checked_constraints(constraints)
    if not isinstance(frozen, Iterable):
        raise InvalidValueError(f"frozen must be a list of terms' or tables' keys, not {frozen!r}")
    weighted = [(terms.as_scope(key), weight) for key, weight in weights.items()]
    tabulated = [(terms.as_scope(key), table) for key, table in tables.items()]
    scopes = [scope for scope, _ in weighted + tabulated]
    fixed = {frozenset(terms.as_scope(key)) for key in frozen}
    if fixed and (stray := fixed - set(map(frozenset, scopes))):
        raise InvalidValueError(f"frozen names {tuple(stray.pop())}, which is no term or table")
    summed = [tuple(each.terms) for each in constraints.values()]
    units = terms.collect_units(scopes + summed, given, default)
    products = terms.products_from(units, weighted, fixed)
    linear = Linear.stated(units, constraints)
    return assemble(units, products, terms.tables_from(units, tabulated, fixed), linear=linear)
