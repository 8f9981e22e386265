"""Named data sets: found in PGMBM_DATA or the cache, or else downloaded into the cache."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pgmbm.io.atomic import replacing
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import FileError, InvalidValueError, one_of
from pgmbm.tables.datasets.catalogue import DATASETS
from pgmbm.tables.datasets.letters import noisy_letters
from pgmbm.tables.files.data_file import read_table
from pgmbm.tables.read_options import ReadOptions


def load_dataset(name: str, split: str = "train", **options: Any) -> Any:
    """One split, an example a row, unscaled: uint8, except for `music` and `normal`.

    `news20_bow` is a scipy CSR array, and the others are dense.
    Only `letters`, which is generated, takes `options`: those of `noisy_letters`.
    """
    dataset = DATASETS[one_of("data set", name, DATASETS)]
    one_of(f"split of {name}:", split, dataset.splits)
    if name == "letters":
        for option in options:
            one_of("option of letters:", option, noisy_letters.__kwdefaults__ or ())
        return noisy_letters(split, **options)
    if options:
        raise InvalidValueError(
            f"{name} is fixed data and takes no options, but was given {', '.join(options)}"
        )
    if name == "digits":
        return _digits(split)
    if name == "normal":
        # RandomState's stream is frozen, so the rows are the same under every numpy.
        rng = np.random.RandomState(list(dataset.splits).index(split))
        return rng.normal(size=_shape(name, split))
    for path in _places(name, split):
        if path.exists():
            values = read_table(path, ReadOptions(key=_key(name, split))).values
            if values.shape != _shape(name, split):
                raise FileError(
                    f"{path} holds {split} rows of shape {values.shape}, but {name} has "
                    f"{_shape(name, split)}; remove or replace that file"
                )
            return _sparse(values) if dataset.is_sparse else values
    if split not in dataset.downloads:
        raise FileError(f"no public address is known for {name} ({split}); {_remedy(name, split)}")
    return _download(name, split)


def _sparse(values: Array) -> Any:
    from scipy.sparse import csr_array

    return csr_array(values)


def _digits(split: str) -> Array:
    from sklearn.datasets import load_digits

    images = load_digits().data.astype(np.uint8)
    # RandomState's stream is frozen, so the split is the same under every numpy.
    order = np.random.RandomState(0).permutation(len(images))
    splits = DATASETS["digits"].splits
    parts = np.split(order, np.cumsum([part.n_rows for part in splits.values()]))
    return images[parts[list(splits).index(split)]]


def _shape(name: str, split: str) -> tuple[int, int]:
    return DATASETS[name].splits[split].n_rows, DATASETS[name].n_columns


def _key(name: str, split: str) -> str:
    """The split's name in an .npz file. A set that was never split is stored as "data"."""
    return "data" if list(DATASETS[name].splits) == ["train"] else split


def _cache() -> Path:
    if folder := os.environ.get("PGMBM_CACHE"):
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("pgmbm"))


def _places(name: str, split: str) -> list[Path]:
    given = os.environ.get("PGMBM_DATA")
    folders = [Path(given).expanduser(), _cache()] if given else [_cache()]
    return [folder / file for folder in folders for file in (f"{name}.npz", f"{name}.{split}.npz")]


def dataset_files(name: str) -> list[Path]:
    """Every place that the set is read from; none for an unknown name."""
    splits = DATASETS[name].splits if name in DATASETS else ()
    return [path for split in splits for path in _places(name, split)]


def _remedy(name: str, split: str) -> str:
    return (
        f"put {name}.npz, with an array {_key(name, split)!r} of shape {_shape(name, split)}, in "
        f"the folder that PGMBM_DATA names ({os.environ.get('PGMBM_DATA') or 'now unset'}) "
        f"or in {_cache()}"
    )


def _download(name: str, split: str) -> Array:
    import pooch

    download = DATASETS[name].downloads[split]
    options = ReadOptions(format=download.format, key=download.key)
    try:
        _cache().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_cache()) as folder:
            path = pooch.retrieve(
                download.url, download.checksum, fname=f"{name}.{split}", path=folder
            )
            values = _checked(read_table(path, options).values, name, split)
    except (OSError, ValueError) as error:
        raise FileError(
            f"cannot download {name} from {download.url} ({str(error)[:200]}); "
            f"{_remedy(name, split)}"
        ) from None
    with replacing(_cache() / f"{name}.{split}.npz") as file:
        np.savez_compressed(file, **{_key(name, split): values})  # type: ignore[arg-type]
    return values


def _checked(values: Array, name: str, split: str) -> Array:
    if values.shape != _shape(name, split):
        raise ValueError(f"it has shape {values.shape}")
    with np.errstate(invalid="ignore"):
        values = values.astype(np.uint8, order="C")
    if not hashlib.sha256(values.data).hexdigest().startswith(DATASETS[name].splits[split].digest):
        raise ValueError("its rows differ from the published ones")
    return values
