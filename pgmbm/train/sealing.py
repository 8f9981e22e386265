"""A run's state, made unreadable to anyone who lacks its training rows.

Chains are clamped to rows or start at them, hidden means can be solved for them, and the momentum
of a small batch is little else. Resuming needs all of these to the last bit, and it needs the rows
too. So the rows' digest is the key of a stream cipher, and a checkpoint keeps only a hash of it.
"""

import hashlib

import numpy as np

from pgmbm.ir.arguments import Array


def toggled(array: Array, key: str) -> Array:
    """Sealed if it was open, and open if it was sealed: its bytes XOR SHAKE-256 of `key`.

    No two arrays may be sealed under one key, since the XOR of the two would be open.
    """
    stream = np.frombuffer(hashlib.shake_256(key.encode()).digest(array.nbytes), np.uint8)
    return (
        (np.frombuffer(array.tobytes(), np.uint8) ^ stream).view(array.dtype).reshape(array.shape)
    )


def fingerprint(digest: str) -> str:
    """Tells digests apart without giving them away."""
    return "sha256:" + hashlib.sha256(digest.encode()).hexdigest()[:32]
