"""pyAgrum's dialect of UAI, whose tables are not in the order of their scopes.

Its first variable changes fastest. In a Bayesian network that is the child, and then the parents
as the scope lists them. In a Markov field, a comment at each table lists the variables.
"""

import re

from pgmbm.io.models.tokens import Tokens
from pgmbm.ir.errors import FileError

#: The scopes follow the word BAYES or MARKOV, two counts and the cardinalities.
_FIRST_SCOPE = 4
_FAMILY = re.compile(rb"(\d+) ((?:\d+ )*)(\d+)   # .*")
_TABLE = re.compile(rb"(?m)^\d+ # \{([\d, ]*)\}")


def as_standard(tokens: Tokens) -> Tokens:
    """Without comments, and with each scope in the order of its table. Lines keep their numbers."""
    lines = tokens.text.split(b"\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    plain = tokens.without(rb"#.*")
    found = _families(lines) if plain.word(0) == "BAYES" else _cliques(tokens.text)
    places = filled[_FIRST_SCOPE : _FIRST_SCOPE + len(found)]
    lines = plain.text.split(b"\n")
    is_whole = len(filled) > _FIRST_SCOPE and lines[filled[3]].split() == [b"%d" % len(found)]
    if not is_whole or [sorted(lines[n].split()) for n in places] != list(map(sorted, found)):
        line = tokens.text.count(b"\n", 0, tokens.text.index(b"#")) + 1
        raise FileError(
            f"{tokens.path}, line {line}: UAI has no comments. pyAgrum writes some, and puts its "
            f"tables in another order, so its files are read only as it saved them. If the "
            f"comments are not pyAgrum's, remove them"
        )
    for number, scope in zip(places, found, strict=True):
        lines[number] = b" ".join(scope)
    return Tokens(tokens.path, b"\n".join(lines))


def _families(lines: list[bytes]) -> list[list[bytes]]:
    matches = filter(None, map(_FAMILY.fullmatch, lines))
    return [[found[1], *found[2].split()[::-1], found[3]] for found in matches]


def _cliques(text: bytes) -> list[list[bytes]]:
    listed = (re.findall(rb"\d+", found) for found in _TABLE.findall(text))
    return [[b"%d" % len(variables), *variables[::-1]] for variables in listed]
