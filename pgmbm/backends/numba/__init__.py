"""Fused, vectorised and threaded kernels, compiled by numba."""

from numba import config

from pgmbm.ir.errors import PgmbmError

if config.DISABLE_JIT:
    raise PgmbmError(
        "NUMBA_DISABLE_JIT is set, but the numba backend's kernels cannot run uncompiled; "
        "unset it, or choose the backend scipy"
    )
