"""dimod: its models, pgmbm's annealer as one of its samplers, and its samplers in training."""

try:
    import dimod  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "pgmbm.interop.dimod needs the dimod extra; in pgmbm's folder, run: pip install '.[dimod]'",
        name=error.name,
    ) from error

from pgmbm.interop.dimod.conversions import from_dimod, to_bqm, to_polynomial
from pgmbm.interop.dimod.sampler import AnnealingSampler
from pgmbm.interop.dimod.source import SamplerSource

__all__ = ["AnnealingSampler", "SamplerSource", "from_dimod", "to_bqm", "to_polynomial"]
