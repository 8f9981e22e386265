"""What pgmbm is held against on a card: a dense RBM in torch, and Gibbs samplers in JAX."""

import numpy as np

from benchmarks.learners import DECAY, MOMENTUM, RATE

#: name -> the type of its matrix products, and whether the step is compiled and replayed
TORCH = {"TF32": ("float32", False), "bfloat16, compiled": ("bfloat16", True)}


def torch_rbm(n_hidden, rows, batch, variant):
    """CD-1 with momentum and decay, in four products a step: epoch(), and reconstruct(rows).

    The weights and their velocity are float32 in every variant.
    """
    import torch

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    name, is_compiled = TORCH[variant]
    dtype, rows = getattr(torch, name), torch.from_numpy(rows).cuda()
    shapes = (rows.shape[1], n_hidden), (rows.shape[1],), (n_hidden,)
    values = [0.01 * torch.randn(shape, device="cuda") for shape in shapes]
    velocities = [torch.zeros_like(value) for value in values]
    narrow = [value.to(dtype) for value in values]
    weights, visible_bias, hidden_bias = narrow
    # A dense layer this wide diverges at the rate that suits 500 hidden units.
    rate = RATE * 500 / n_hidden

    def up(visible):
        return torch.addmm(hidden_bias, visible, weights).sigmoid_()

    def down(hidden):
        return torch.addmm(visible_bias, hidden, weights.T).sigmoid_()

    def draw(means):
        return (torch.rand_like(means, dtype=torch.float32) < means).to(dtype)

    def step(pick):
        data = draw(rows[pick])
        means = up(data)
        free = draw(down(draw(means)))
        visible, hidden = torch.cat([data, free]), torch.cat([means, -up(free)])
        gradients = visible.T @ hidden, (data - free).sum(0), hidden.sum(0)
        for value, velocity, copy, gradient in zip(
            values, velocities, narrow, gradients, strict=True
        ):
            velocity.mul_(MOMENTUM).add_(gradient, alpha=rate / batch).add_(
                value, alpha=-rate * DECAY
            )
            value.add_(velocity)
            if copy is not value:
                copy.copy_(value)

    step = torch.compile(step, dynamic=False) if is_compiled else step
    pick, graph = torch.arange(batch, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(3):
        step(pick)
    with torch.cuda.graph(graph):
        step(pick)

    def epoch():
        for some in torch.randperm(len(rows), device="cuda").view(-1, batch):
            pick.copy_(some)
            graph.replay()
        torch.cuda.synchronize()

    def reconstruct(some):
        return down(up(torch.from_numpy(some).to("cuda", dtype))).float().cpu().numpy()

    return epoch, reconstruct


def jax_gibbs(biases, pairs, weights, colours, chains, sweeps):
    """seed -> (chains, spins) states, for a graph whose spins all have as many neighbours.

    Spins are bytes, with chains adjacent and each colour in one run of rows, and XLA fuses a
    colour's gathers, sums and draws.
    """
    import jax
    import jax.numpy as jnp

    place = np.argsort(order := np.concatenate(colours))
    ends = place[np.concatenate([pairs, pairs[:, ::-1]])]
    by_spin = np.argsort(ends[:, 0], kind="stable").reshape(len(biases), -1)
    others, couplings = ends[by_spin, 1].astype(np.int32), np.tile(weights, 2)[by_spin]
    couplings, biases = couplings.astype(np.float32), biases[order].astype(np.float32)
    starts = np.cumsum([0, *map(len, colours)])

    def sweep(spins, key):
        for own, first, last in zip(
            jax.random.split(key, len(colours)), starts, starts[1:], strict=False
        ):
            field = biases[first:last, None]
            for k in range(others.shape[1]):
                field = field + couplings[first:last, k, None] * spins[others[first:last, k]]
            is_up = jax.random.uniform(own, field.shape) < jax.nn.sigmoid(2 * field)
            spins = spins.at[first:last].set(jnp.where(is_up, 1, -1).astype(jnp.int8))
        return spins, None

    @jax.jit
    def run(key):
        first, second = jax.random.split(key)
        spins = jax.random.rademacher(first, (len(biases), chains), jnp.int8)
        return jax.lax.scan(sweep, spins, jax.random.split(second, sweeps))[0][place].T

    return lambda seed: np.asarray(run(jax.random.key(seed)))
