"""The named data sets: their splits, credit and public addresses."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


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
