"""One greedy elimination order, in the subset of Python that a backend can also compile.

`[0][:0]` is an empty list whose type a compiler can tell.
"""

import heapq
from typing import Any


def eliminate_greedily(
    first: Any,
    second: Any,
    bits: Any,
    bias: Any,
    fill_weight: float,
    size_weight: float,
    max_bits: float,
) -> tuple[list[int], float, int, float, int]:
    """Keep removing the unit of least bias + fill_weight * fill + size_weight * size.

    The graph has edges (first[e], second[e]), and unit u has 2^bits[u] states. A unit's size is
    the bits of its neighbours. Its fill is the sum of bits[a] * bits[b] over those of their
    pairs that its removal would join; both are kept up to date edge by edge.

    Returns the order, the entries of all its products, the neighbours and bits of its largest
    product, and the effort spent. The order stops short at a product above `max_bits`.
    """
    n = len(bits)
    neighbours = [[unit][:0] for unit in range(n)]
    edges = {-1}
    size, fill = [0.0] * n, [0.0] * n
    is_gone, is_stale = [False] * n, [False] * n
    stale = [0][:0]

    def touch(unit: int) -> None:
        if not is_stale[unit]:
            is_stale[unit] = True
            stale.append(unit)

    def join(a: int, b: int) -> int:
        if len(neighbours[a]) > len(neighbours[b]):
            a, b = b, a
        if fill_weight:
            shared = 0.0
            for c in neighbours[a]:
                if not is_gone[c] and min(b, c) * n + max(b, c) in edges:
                    shared += bits[c]
                    fill[c] -= bits[a] * bits[b]
                    touch(c)
            fill[a] += bits[b] * (size[a] - shared)
            fill[b] += bits[a] * (size[b] - shared)
        edges.add(min(a, b) * n + max(a, b))
        neighbours[a].append(b)
        neighbours[b].append(a)
        size[a] += bits[b]
        size[b] += bits[a]
        return 4 + (len(neighbours[a]) if fill_weight else 0)

    effort = 20 * n
    for edge in range(len(first)):
        effort += join(first[edge], second[edge])
    score = [bias[u] + fill_weight * fill[u] + size_weight * size[u] for u in range(n)]
    queue = [(score[unit], unit) for unit in range(n)]
    heapq.heapify(queue)

    order = [0][:0]
    work, width, widest = 0.0, 0, 0.0
    while len(order) < n:
        queued, unit = heapq.heappop(queue)
        if is_gone[unit] or queued != score[unit]:
            continue
        around = [other for other in neighbours[unit] if not is_gone[other]]
        width, widest = max(width, len(around)), max(widest, size[unit] + bits[unit])
        if widest > max_bits:
            break
        work += 2.0 ** (size[unit] + bits[unit])
        for i, a in enumerate(around):
            effort += 8 + i
            for j in range(i):
                b = around[j]
                if min(a, b) * n + max(a, b) not in edges:
                    effort += join(a, b)
        is_gone[unit] = True
        order.append(unit)
        for a in around:
            size[a] -= bits[unit]
            fill[a] -= bits[unit] * (size[a] - size[unit] + bits[a])
            touch(a)
        while stale:
            a = stale.pop()
            is_stale[a] = False
            score[a] = bias[a] + fill_weight * fill[a] + size_weight * size[a]
            heapq.heappush(queue, (score[a], a))
    return order, work, width, widest, effort
