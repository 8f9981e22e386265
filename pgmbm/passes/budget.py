"""The limit on what one pass may add to a model."""

import math

from pgmbm.ir.errors import BudgetError

MAX_BYTES = 2**31


def check_budget(what: str, count: int, order: int, remedy: str) -> None:
    """Refuse to make `count` weights that have `order` indices each, if they pass the limit."""
    if count * 8 * (order + 1) > MAX_BYTES:
        shown = f"{count:,}" if count < 10**15 else f"about 10^{math.log10(count):.0f}"
        raise BudgetError(
            f"{what} would make {shown} weights, which need more than the limit of "
            f"{MAX_BYTES / 2**30:g} GiB; {remedy}"
        )
