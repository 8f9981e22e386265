"""One small table in every data format, written by the field's own libraries where they can."""

import functools
import gzip
import io
import struct

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.io import savemat

VALUES = np.array([[1.0, 0, -2.5], [0, 0, 4], [0, 7, 0.125], [3, 0, 0]])
NAMES = ["a", "b c", "é"]
ARFF_HEAD = (
    "% A note\n@RELATION r\n@attribute a numeric\n@attribute 'b c' {0,7}\n@attribute é REAL\n"
)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


@functools.cache
def samples():
    frame, matrix = pd.DataFrame(VALUES, columns=NAMES), sparse.csr_array(VALUES)
    contents = {
        "t.csv": frame.to_csv(index=False),
        "indexed.csv": frame.to_csv(sep=";", decimal=","),
        "t.tsv": frame.to_csv(sep="\t", index=False),
        "t.txt": written(lambda file: np.savetxt(file, VALUES)),
        "t.xlsx": written(lambda file: frame.to_excel(file, startrow=2, startcol=1)),
        "t.parquet": written(frame.to_parquet),
        "t.npy": written(lambda file: np.save(file, VALUES.astype(">f4"))),
        "t.npz": written(lambda file: np.savez_compressed(file, VALUES)),
        "sparse.npz": written(lambda file: sparse.save_npz(file, matrix)),
        "sparse-coo.npz": written(lambda file: sparse.save_npz(file, matrix.tocoo(), False)),
        "t.mat": written(lambda file: savemat(file, {"note": "text", "X": VALUES})),
        "packed.mat": written(lambda file: savemat(file, {"X": VALUES}, do_compression=True)),
        "sparse.mat": written(lambda file: savemat(file, {"X": matrix})),
        "t.idx": struct.pack(">4B3I", 0, 0, 14, 3, 4, 1, 3) + VALUES.astype(">f8").tobytes(),
        "sparse.libsvm": "-2.5 1:1\n+4 # none\n0.125 qid:3 2:7\n0 1:3 \n",
        "t.arff": ARFF_HEAD + "@data\n1,0,-2.5\n0, '0', 4 % x\n\n0,7,0.125\n3,0,0\n",
        "sparse.arff": ARFF_HEAD + "@DATA\n{0 1, 2 -2.5}\n{2 4}\n{1 7,2 0.125}\n{0 3}\n",
    }
    contents = {k: v.encode() if isinstance(v, str) else v for k, v in contents.items()}
    return contents | {"t.csv.gz": gzip.compress(contents["t.csv"], mtime=0)}
