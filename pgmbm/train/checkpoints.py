"""A run's whole state in one file, and the check that it is the same run that goes on.

The state is encrypted, since it gives training rows away: chains start at rows or are clamped to
them, and a small batch's momentum is little else. Resuming needs the rows anyway, so their digest
is the key, and the file keeps only a hash of that.
"""

import dataclasses
import hashlib
import itertools
import json
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from pgmbm.infer.cluster import ExecutorError
from pgmbm.io.archives import open_archive
from pgmbm.io.documents import changes, digest, from_json
from pgmbm.io.files import replacing
from pgmbm.io.models import model_file
from pgmbm.ir.arguments import Array, as_path
from pgmbm.ir.errors import BudgetError, FileError, InvalidValueError, PgmbmError, warn
from pgmbm.ir.model import Model
from pgmbm.train.learner import State
from pgmbm.train.options import Training, with_ignored_reset

FORMAT = 2
#: The names of the tables in a run's identity. The digest of the first is the key.
_TABLES = ("the training data", "the sample weights", "the validation data")
#: Writing takes at most one part in this many of the run's time, and waits at least a second.
_WORK_PER_WRITE = 30
_FAULTS = (PgmbmError, ValueError, TypeError, LookupError, AttributeError, OverflowError)


class Saved(NamedTuple):
    header: dict[str, Any]
    models: dict[str, Model]
    state: State


class Checkpoint:
    how_to_resume = "go on with --resume, or resume=True"

    def __init__(self, path: Any, context: Mapping[str, Any] | None = None) -> None:
        """`context` is what else, such as a spec, must be as it was for a run to go on."""
        self.path, self._identity = as_path(path), dict(context or {})
        self._due, self._key = 0.0, ""
        #: The digests of the models that this run gave when it had fewer epochs.
        self._results: list[str] = []
        #: How many epochs the file holds.
        self.n_epochs = 0

    def open(self, identity: Mapping[str, Any], model: Model, *, resume: bool) -> Saved | None:
        """What to go on from. `model` may be the one that the run began with, or any it gave."""
        self._key = identity[_TABLES[0]]
        identity = {**self._identity, **_keyless(identity), "the model": model_digest(model)}
        self._identity = json.loads(json.dumps(_with_text_keys(identity), default=_plain))
        for left_by_a_kill in self.path.parent.glob(".*.tmp"):
            if left_by_a_kill.name.startswith(f".{self.path.name}."):
                left_by_a_kill.unlink(missing_ok=True)
        if not resume:
            self._set_aside()
            return None
        if not self.path.exists():
            warn(f"there is no checkpoint at {self.path}, so training starts from the beginning")
            return None
        saved = self._read()
        with self.blaming_the_file():
            results = [*saved.header.get("results", ()), saved.header["result"]]
            self._results = list(dict.fromkeys(filter(None, results)))
            self.n_epochs = len(saved.header["epochs"])
            found = self._changes(saved.header)
        if found:
            raise InvalidValueError(
                f"cannot resume from {self.path}: {'; '.join(found[:8])}. "
                f"Put that back, or move the file away to start afresh"
            )
        if (nonce := saved.header["nonce"]) is None:
            return saved
        return saved._replace(state=self._ciphered(saved.state, nonce))

    def continued(self, options: Training) -> Training:
        """A run from before there was an "auto" goes on with the defaults that it began with."""
        if options.method != "auto" or not self.path.exists():
            return options
        header = self._read().header
        with self.blaming_the_file():
            was = header["identity"]["train"]
            if "backups" in header or was["method"] not in ("cd", "pcd"):
                return options
            names = ("optimizer", "momentum", "center", "data_biases")
            kept = {n: was.get(n) for n in names if getattr(options, n) is None}
            return dataclasses.replace(options, method=was["method"], **kept)

    def _ciphered(self, state: State, nonce: str) -> State:
        """Encrypts, and decrypts. Each array has its own key, or the XOR of two would be open."""
        return {
            part: {
                n: _xor_with_stream(a, f"{self._key} {nonce} {part}/{n}") for n, a in held.items()
            }
            for part, held in state.items()
        }

    def _changes(self, header: dict[str, Any]) -> list[str]:
        was, now = header["identity"], self._identity
        if now["the model"] in self._results:
            now["the model"] = was["the model"]
        first, last = was["train"]["epochs"], now["train"]["epochs"]
        # `seconds` only bounds a run, so a resumed one may be given any.
        free = {"epochs": None, "seconds": None}
        found = changes(*(each | {"train": each["train"] | free} for each in (was, now)))
        if first != last and (reason := _why_epochs_are_fixed(now["train"], header["epochs"])):
            found.append(f"train.epochs was {first} and is now {last}, but {reason}")
        return found

    def _set_aside(self) -> None:
        """A forgotten `resume` must not cost the work of a run that was cut short."""
        if self.path.exists() and self._read().header["result"] is None:
            marks = (f".unfinished{count if count > 1 else ''}" for count in itertools.count(1))
            places = (self.path.with_stem(self.path.stem + mark) for mark in marks)
            kept = next(place for place in places if not place.exists())
            try:
                self.path.replace(kept)
            except OSError as error:
                raise FileError(f"cannot move {self.path} aside: {error.strerror}") from None
            warn(
                f"the checkpoint of an unfinished run was moved to {kept}; "
                f"to go on with that run, move it back and resume"
            )

    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def write(self, saved: Saved) -> None:
        began = time.perf_counter()
        nonce = secrets.token_hex(16)
        header = {"pgmbm": "checkpoint", "format": FORMAT, "identity": self._identity}
        header |= {"nonce": nonce, "results": self._results}
        text = json.dumps(header | saved.header, default=_plain)
        parts = self._ciphered(saved.state, nonce) | {
            f"{n} model": model_file.to_arrays(m) for n, m in saved.models.items()
        }
        arrays = {f"{part}/{name}": a for part, held in parts.items() for name, a in held.items()}
        with suppress(OSError):  # `replacing` tells the cause
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as file:
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)  # type: ignore[arg-type]
        self.n_epochs, now = len(saved.header["epochs"]), time.perf_counter()
        self._due = now + max(1.0, _WORK_PER_WRITE * (now - began))

    def _read(self) -> Saved:
        """With its state as the file has it: encrypted, unless the header's nonce is None."""
        parts: State = defaultdict(dict)
        with self.blaming_the_file(), open_archive(self.path) as archive:
            header = from_json(archive["header"].tobytes().decode())
            found = header["format"] if header["pgmbm"] == "checkpoint" else None
            if found in (1, FORMAT):
                header = _from_format_1(header) if found == 1 else header
                for name in set(archive) - {"header"}:
                    part, member = name.split("/", 1)
                    parts[part][member] = archive[name]
                names = [part for part in parts if part.endswith(" model")]
                models = {n.split()[0]: model_file.from_arrays(parts.pop(n)) for n in names}
                return Saved({"result": None} | header, models, dict(parts))
        if found is None:
            raise FileError(f"{self.path} is not a checkpoint")
        raise FileError(f"{self.path} has checkpoint format {found}, not {FORMAT}; upgrade pgmbm")

    @contextmanager
    def noting_how_to_resume(self) -> Iterator[None]:
        """Add that to an error that interrupts the run."""
        try:
            yield
        except (KeyboardInterrupt, FileError, ExecutorError) as error:
            if self.n_epochs:
                error.add_note(
                    f"{self.path} holds the run up to epoch {self.n_epochs}; {self.how_to_resume}."
                )
            raise

    @contextmanager
    def blaming_the_file(self) -> Iterator[None]:
        """Report an error in code that uses the file's content as damage to the file."""
        try:
            yield
        except BudgetError:
            raise
        except _FAULTS as error:
            raise FileError(
                f"{self.path} is damaged, or is not a checkpoint ({error}); "
                f"move it away to start afresh"
            ) from None


def _xor_with_stream(array: Array, key: str) -> Array:
    """A stream cipher: the array's bytes XOR the SHAKE-256 of `key`."""
    stream = np.frombuffer(hashlib.shake_256(key.encode()).digest(array.nbytes), np.uint8)
    mixed = np.frombuffer(array.tobytes(), np.uint8) ^ stream
    return mixed.view(array.dtype).reshape(array.shape)


def _keyless(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Every table's digest is hashed again, as the validation rows may be the training rows."""
    hashes = {n: hashlib.sha256(identity[n].encode()) for n in _TABLES if n in identity}
    return {**identity, **{n: "sha256:" + found.hexdigest()[:32] for n, found in hashes.items()}}


def _from_format_1(header: dict[str, Any]) -> dict[str, Any]:
    """Its state is not encrypted, and its options may include some that the method ignores."""
    identity = _keyless(header["identity"])
    identity["train"] = with_ignored_reset(identity["train"])
    return header | {"identity": identity, "nonce": None}


def run_identity(options: Training, *tables: Any) -> dict[str, Any]:
    """`tables` are the `_TABLES`. An option that is off is left out, so that more may be added."""
    settings = {name: value for name, value in vars(options).items() if value is not False}
    if options.method == "auto":  # for which False is a choice, and None leaves it open
        settings = vars(options)
    digests = {
        n: digest(table) for n, table in zip(_TABLES, tables, strict=True) if table is not None
    }
    return {"train": settings, **digests}


def model_digest(model: Model) -> str:
    units = model.units
    arrays = [array for g in model.factor_groups for array in (g.index, g.weights, g.frozen)]
    # Standardised or relabelled columns can give the same unit values from other data.
    columns = json.dumps(model.encoding and model.encoding.to_data()["codecs"], default=_plain)
    arrays.append(np.frombuffer(columns.encode(), np.uint8))
    return digest(units.kind, units.role, units.n_states, units.sigma, *arrays)


def _why_epochs_are_fixed(train: Mapping[str, Any], done: list[Any]) -> str | None:
    if train["method"] == "auto":
        return "the default method's choices are laid out over the whole run"
    if train["epochs"] < len(done) and not train["prune"]:
        return f"{len(done)} are done"
    for name, value in train.items():
        is_line = isinstance(value, dict) and "end" in value
        if is_line or (name in ("prune", "rewire", "patience") and value):
            return f"{name} is laid out over the whole run"
    return None


def _with_text_keys(value: Any) -> Any:
    """JSON takes no numpy integer as the epoch of a schedule."""
    if isinstance(value, Mapping):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return value


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not callable(value):
        return vars(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
