"""The names of inference methods, and the choice of one for a query."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from pgmbm.infer.adaptive import Adaptive
from pgmbm.infer.ais_methods import AIS, RAISE
from pgmbm.infer.belief_propagation import BeliefPropagation
from pgmbm.infer.gibbs import Gibbs
from pgmbm.infer.importance import Importance
from pgmbm.infer.method import Effort, Exact, Method, Question, effort_of, no_effect
from pgmbm.infer.query import Query, tempered
from pgmbm.infer.runtime import Runtime
from pgmbm.infer.tempering import ParallelTempering
from pgmbm.ir.arguments import Seed, generator, name_and_options
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model

#: A name, {name: {option: value}} as a spec writes a pass, or the method itself.
MethodLike: TypeAlias = str | Mapping[str, Any] | Method

#: Past the budget of exact inference, "auto" takes the first other one that answers the question.
METHODS: dict[str, type[Method]] = {
    "exact": Exact,
    "ais": AIS,
    "raise": RAISE,
    "adaptive": Adaptive,
    "gibbs": Gibbs,
    "tempering": ParallelTempering,
    "importance": Importance,
    "bp": BeliefPropagation,
}


def names_for(*questions: Question) -> list[str]:
    """What `method` may be, in a query that comes down to these questions."""
    able = (name for name, kind in METHODS.items() if set(questions) & set(kind.answers))
    return ["auto", *able]


def ask(
    model: Model,
    runtime: Runtime,
    question: Question,
    method: MethodLike,
    effort: Effort,
    temperature: float,
    rng: Seed,
) -> Query:
    (chosen,) = choose(method, effort, question)
    is_auto = name_of(method) == "auto"
    return Query(tempered(model, temperature), runtime, generator(rng), chosen, is_auto)


def name_of(method: MethodLike) -> str:
    return _spelt_out(method)[0]


def choose(method: MethodLike, effort: Effort, *questions: Question) -> list[Method]:
    """For each question, the method that was named if it answers that, and else "auto"'s.

    Each takes the options that it has. One that none of them has is refused.
    """
    name, options = _spelt_out(method)
    one_of("method", name, names_for(*questions))
    for key, value in effort_of(effort).items():
        if options.setdefault(key, value) != value:
            raise InvalidValueError(f"{key} is given as {options[key]} and as {value}")
    kinds = [_answering(question, name) for question in questions]
    used = list(dict.fromkeys(key for kind in kinds for key in kind.options()))
    for key in options:
        if key not in used and any(key in kind.options() for kind in METHODS.values()):
            raise no_effect(key, f"with method {name!r}", used)
        one_of(f"option of {name}:", key, used)
    return [kind(**{k: v for k, v in options.items() if k in kind.options()}) for kind in kinds]


def _answering(question: Question, name: str) -> type[Method]:
    if name in METHODS and question in METHODS[name].answers:
        return METHODS[name]
    return next(kind for kind in METHODS.values() if kind is not Exact and question in kind.answers)


def _spelt_out(method: MethodLike) -> tuple[str, dict[str, Any]]:
    """Its name, and the options that it sets."""
    if isinstance(method, Method):
        if METHODS.get(method.name) is not type(method):
            raise InvalidValueError(f"{type(method).__name__} is not registered in METHODS")
        method = {method.name: vars(method)}
    return name_and_options("method", method)
