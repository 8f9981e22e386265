"""The named data sets: generated, found in PGMBM_DATA or the cache, or downloaded."""

import hashlib
import os
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

import numpy as np

from pgmbm.io.files import replacing
from pgmbm.ir.arguments import Array, positive, read_only, whole
from pgmbm.ir.errors import FileError, InvalidValueError, one_of
from pgmbm.tables.files.data_file import read_table
from pgmbm.tables.read_options import ReadOptions

LETTERS = ascii_uppercase[:24]
SIDE = 50
CODE_BITS = 5


class Split(NamedTuple):
    n_rows: int
    #: The start of the SHA-256 of its uint8 values, which a download must reproduce.
    digest: str = ""


class Download(NamedTuple):
    url: str
    format: Literal["idx", "text", "mat", "npz"]
    #: The array's name, in a file that holds several.
    key: str | None = None
    #: Of the file itself, where one is published.
    checksum: str | None = None


@dataclass(frozen=True)
class Dataset:
    credit: str
    n_columns: int
    splits: dict[str, Split]
    #: A split that is absent here has no known address that gives exactly its rows.
    downloads: dict[str, Download] = field(default_factory=dict)
    #: The value of a pixel that is fully on; 1 for data that needs no scaling.
    gray_levels: int = 1
    #: Whether it is given as a CSR array.
    is_sparse: bool = False


_SPLITS = ("train", "valid", "test")
_LAROCHELLE = "Larochelle & Murray 2011"
_MARLIN = "Marlin, Swersky, Chen & de Freitas 2010"
_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"  # a mirror; the authors' page is gone
_BINARIZED = "http://www.cs.toronto.edu/~larocheh/public/datasets/binarized_mnist"
_DEBD = "https://github.com/UCLA-StarAI/Density-Estimation-Datasets/raw/37d53c1/datasets"
_DNA = "https://github.com/mgermain/MADE/raw/HEAD/datasets/dna.npz"


def _splits(*splits: tuple[int, str]) -> dict[str, Split]:
    return {name: Split(*split) for name, split in zip(_SPLITS, splits, strict=True)}


def _debd(name: str, splits: tuple[str, ...] = _SPLITS) -> dict[str, Download]:
    return {split: Download(f"{_DEBD}/{name}/{name}.{split}.data", "text") for split in splits}


def _caltech(side: int, md5: str) -> dict[str, Download]:
    url = f"https://people.cs.umass.edu/~marlin/data/caltech101_silhouettes_{side}_split1.mat"
    keys = zip(_SPLITS, ("train_data", "val_data", "test_data"), strict=True)
    return {split: Download(url, "mat", key, f"md5:{md5}") for split, key in keys}


DATASETS: dict[str, Dataset] = {
    "digits": Dataset(
        "Alpaydin & Kaynak (UCI), as shipped with scikit-learn",
        64,
        _splits((1200, ""), (297, ""), (300, "")),
        gray_levels=16,
    ),
    "letters": Dataset(
        "Generated here, after Farguell et al. 2006; not public data",
        2505,
        _splits((2400, ""), (2400, ""), (2400, "")),
    ),
    "normal": Dataset(
        "Generated here, after Mocanu et al. 2016; not public data",
        100,
        {"train": Split(700), "test": Split(300)},
    ),
    "mnist": Dataset(
        "LeCun, Cortes & Burges",
        784,
        {"train": Split(60000, "741c988805d008ac"), "test": Split(10000, "6d87418db22cc802")},
        {
            "train": Download(f"{_MNIST}/train-images-idx3-ubyte.gz", "idx"),
            "test": Download(f"{_MNIST}/t10k-images-idx3-ubyte.gz", "idx"),
        },
        gray_levels=255,
    ),
    "mnist_binarized": Dataset(
        f"Salakhutdinov & Murray 2008; {_LAROCHELLE}",
        784,
        _splits(
            (50000, "43490d4d6ac90027"), (10000, "069b4f0beb389b77"), (10000, "ca0294c3b8d984c7")
        ),
        {s: Download(f"{_BINARIZED}/binarized_mnist_{s}.amat", "text") for s in _SPLITS},
    ),
    "caltech28": Dataset(
        _MARLIN,
        784,
        _splits((4100, "e16c69228270895e"), (2264, "67a4e3a2ee22d8dc"), (2307, "4abecf7121e7eeb9")),
        _caltech(28, "4483e9c14b188fd09937f9ea6f9ea777"),
    ),
    "caltech16": Dataset(
        _MARLIN,
        256,
        _splits((4082, "049e75a0658284a2"), (2257, "40e44189c2098947"), (2302, "f82ee6a6601f81e7")),
        _caltech(16, "3baf9e2c023aa4a187e1d1b92b5a734a"),
    ),
    "adult": Dataset(
        f"Becker & Kohavi (UCI); Platt 1998; {_LAROCHELLE}",
        123,
        _splits((5000, "51f7e476ddebd27c"), (1414, "e7e7fe06cb496ce3"), (26147, "")),
        _debd("adult", ("train", "valid")),
    ),
    "connect4": Dataset(
        f"Tromp (UCI); {_LAROCHELLE}",
        126,
        _splits((16000, "66f16f5e05571499"), (4000, "fd3490a0962bd898"), (47557, "")),
        _debd("connect4", ("train", "valid")),
    ),
    "dna": Dataset(
        f"Statlog DNA (UCI); {_LAROCHELLE}",
        180,
        _splits((1400, "425f2f6eb1b989bd"), (600, "99063a569f2e3733"), (1186, "183aa2a8acb410c9")),
        {split: Download(_DNA, "npz", f"{split}_data") for split in _SPLITS},
    ),
    "mushrooms": Dataset(
        f"Schlimmer (UCI); {_LAROCHELLE}",
        112,
        _splits((2000, "bdc96ef5b74d908a"), (500, "a02bb4bbe086e127"), (5624, "02d2b76d77c88d8f")),
        _debd("mushrooms"),
    ),
    "nips": Dataset(
        f"Roweis; {_LAROCHELLE}",
        500,
        _splits((400, "d3533784ce37bd8c"), (100, "b389c16873bbb94a"), (1240, "7163c55ede1f8077")),
        _debd("nips"),
    ),
    "ocr_letters": Dataset(
        f"Kassel; Taskar; {_LAROCHELLE}",
        128,
        _splits(
            (32152, "2ceb795f4645b9dc"), (10000, "6a479926457c272a"), (10000, "d143c4f6d68c4735")
        ),
        _debd("ocr_letters"),
    ),
    "web": Dataset(
        "Platt 1998; the LIBSVM collection", 300, _splits((14000, ""), (3188, ""), (32561, ""))
    ),
    "rcv1_valid_only": Dataset(
        f"Lewis et al. 2004; {_LAROCHELLE}",
        150,
        {"valid": Split(10000, "484d691c5c238f07")},
        _debd("rcv1", ("valid",)),
    ),
    "nltcs": Dataset(
        "Lowd & Davis 2010",
        16,
        _splits(
            (16181, "73385b66808848c9"), (2157, "41bb0f2f25694dbc"), (3236, "72c1a049d0fa72c1")
        ),
        _debd("nltcs"),
    ),
    "bbc": Dataset(
        "Greene & Cunningham 2006; Van Haaren & Davis 2012",
        1058,
        _splits((1670, "d260825f32ad9548"), (225, "6550e6b4d2cb7116"), (330, "07cf5db4a8785061")),
        _debd("bbc"),
    ),
    "music": Dataset("Zhou, Q & King 2014 (UCI)", 70, {"train": Split(1059)}),
    "news20_bow": Dataset(
        "Lang 1995; Rennie (the split by date)",
        20000,
        {"train": Split(11314), "test": Split(7532)},
        is_sparse=True,
    ),
}


def load_dataset(name: str, split: str = "train", **options: Any) -> Any:
    """Get one split of a named data set, from PGMBM_DATA, the cache or its public address.

    Parameters
    ----------
    name : str
        Such as "digits", "mnist" or "mushrooms". docs/data.md lists them all.
    split : str
        "train", "valid" or "test", if the set has it.
    **options
        Only the generated set "letters" takes any: `noise`, the share of pixels that are negated
        (0.2); `code`, "bits" or "category"; `copies` of the alphabet (100); and `seed` (0).

    Returns
    -------
    array of shape (rows, columns)
        Unscaled, and uint8 except for "music" and "normal". "news20_bow" is a scipy CSR array.

    Examples
    --------
    >>> import pgmbm
    >>> pgmbm.load_dataset("normal", "test").shape
    (300, 100)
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


def noisy_letters(
    split: str, *, noise: float = 0.2, code: str = "bits", copies: int = 100, seed: int = 0
) -> Array:
    """`copies` of the alphabet as uint8 rows: the pixels, where 1 is ink, and then the code.

    In every image, the share `noise` of the pixels is negated. The code is the letter's number
    from 0: five "bits", the highest first, or one "category". Each split has noise of its own.
    """
    if positive("noise", noise, or_zero=True) > 1:
        raise InvalidValueError(f"noise is a share of the pixels, from 0 to 1, not {noise!r}")
    one_of("code", code, ("bits", "category"))
    numbers = np.tile(np.arange(len(LETTERS)), whole("copies", copies))
    rng = np.random.default_rng([whole("seed", seed, minimum=0), _SPLITS.index(split)])
    is_negated = np.tile(np.arange(SIDE**2) < round(noise * SIDE**2), (len(numbers), 1))
    pixels = _clean_letters()[numbers] ^ rng.permuted(is_negated, axis=1)
    codes = numbers[:, None]
    if code == "bits":
        codes = codes >> np.arange(CODE_BITS)[::-1] & 1
    return np.hstack([pixels, codes.astype(np.uint8)])


@cache
def _clean_letters() -> Array:
    """(letters, pixels) in STIX, a Times face, at one em to the image."""
    import matplotlib
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import TextPath

    face = FontProperties(fname=Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf"))
    images = np.array([_pixels(TextPath((0, 0), c, size=SIDE, prop=face)) for c in LETTERS])
    read_only(images)
    return images


def _pixels(outline: Any) -> Array:
    """Which pixel centres, from the top left, lie inside an odd number of the outline's loops."""
    from matplotlib.path import Path as Polygon

    down, across = np.indices((SIDE, SIDE)).reshape(2, -1) - (SIDE - 1) / 2
    middle = outline.get_extents().get_points().mean(axis=0)
    centres = np.column_stack([across, -down]) + middle
    inside = [Polygon(loop).contains_points(centres) for loop in outline.to_polygons()]
    return np.logical_xor.reduce(inside)
