"""A user's tables: their files, the meaning of their columns, and queries in their own terms.

    a file --files--> Cells --encoding--> values of units --queries--> infer and train
    a frame --frames--^

`Cells` hold each cell as it was given, and a `Column` reads one column of them as labels or
numbers. An `Encoding` has a `Codec` for each modelled column, which maps cells to its unit's values
and back. `filling` puts answers into the gaps of `Cells`, and `recipes` chooses how `fit` learns.
"""
