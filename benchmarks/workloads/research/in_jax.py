"""Ten of the jobs in JAX, on data of the same sizes. Each returns a function for `jax.jit`, and its arguments."""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return jnp.asarray(rng.standard_normal(shape).astype(dtype))


def uniform(*shape, dtype="float32"):
    return jnp.asarray(rng.random(shape).astype(dtype))


def layers(*sizes):
    return [(normal(a, b) / math.sqrt(a), normal(b) / 10) for a, b in pairwise(sizes)]


def mlp(params, x):
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def adam(loss, params, *data):
    def step(p, m, v, *data):
        value, g = jax.value_and_grad(loss)(p, *data)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        return value, jax.tree.map(lambda p, m, v: p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), p, m, v), m, v

    zeros = jax.tree.map(jnp.zeros_like, params)
    return step, (params, zeros, zeros, *data)


def gae():
    def advantages(rew, val, done):
        def step(last, row):
            r, v, nxt, d = row
            last = r + 0.99 * nxt * (1 - d) - v + 0.99 * 0.95 * (1 - d) * last
            return last, last

        return lax.scan(step, jnp.zeros(16, "float32"), (rew, val[:-1], val[1:], done), reverse=True)[1]

    return advantages, (normal(1024, 16), normal(1025, 16), uniform(1024, 16))


def hmc():
    def leapfrog(q, p, x, y):
        def energy(q):
            z = x @ q
            return (jax.nn.softplus(z) - y * z).sum() + 0.5 * q @ q

        def step(_, state):
            p = state[1] - 0.005 * jax.grad(energy)(state[0])
            return state[0] + 0.005 * p, p

        return lax.fori_loop(0, 20, step, (q, p))[0]

    return leapfrog, (normal(20), normal(20), normal(500, 20), uniform(500))


def pinn():
    def loss(p, x, t):
        def u(x, t):
            return mlp(p, jnp.concatenate([x, t], 1))

        first = jax.grad(lambda x, t: u(x, t).sum(), (0, 1))
        u_x, u_t = first(x, t)
        u_xx = jax.grad(lambda x: first(x, t)[0].sum())(x)
        return jnp.square(u_t + u(x, t) * u_x - 0.01 / math.pi * u_xx).mean()

    return adam(loss, layers(2, 64, 64, 64, 1), uniform(2048, 1), uniform(2048, 1))


def per_sample_grads():
    def clipped(p, x, y):
        def loss(p, x, y):
            return -jax.nn.log_softmax(mlp(p, x))[y]

        g = jax.tree.leaves(jax.vmap(jax.grad(loss), (None, 0, 0))(p, x, y))
        scale = jnp.minimum(1 / jnp.sqrt(sum(jnp.square(v.reshape(64, -1)).sum(1) for v in g)), 1)
        return [jnp.einsum("b,b...->...", scale, v) for v in g]

    return clipped, (layers(64, 128, 128, 10), normal(64, 64), jnp.asarray(rng.integers(10, size=64)))


def jacobian():
    def dynamics(s):
        q, v = s[:4], s[4:]
        return jnp.concatenate([q + 0.01 * v, v + 0.01 * (-jnp.sin(q) * jnp.cos(jnp.roll(q, 1)) - 0.1 * v * abs(v))])

    return jax.vmap(jax.jacrev(dynamics)), (normal(256, 8),)


def cell_500():
    def loss(p, xs):
        def step(h, x):
            ir, iz, i_n = jnp.split(x @ p[0][0] + p[0][1], 3, 1)
            hr, hz, hn = jnp.split(h @ p[1][0] + p[1][1], 3, 1)
            z = jax.nn.sigmoid(iz + hz)
            h = (1 - z) * jnp.tanh(i_n + jax.nn.sigmoid(ir + hr) * hn) + z * h
            return h, h

        return jnp.square(lax.scan(step, jnp.zeros((16, 64), "float32"), xs)[1]).mean()

    return adam(loss, layers(16, 192) + layers(64, 192), normal(500, 16, 16))


def kalman():
    eye = jnp.eye(4, dtype="float32")
    a, h, q, r = eye + 0.01 * normal(4, 4), normal(2, 4), 0.1 * eye, eye[:2, :2]

    def step(state, y):
        x, p = a @ state[0], a @ state[1] @ a.T + q
        k = jnp.linalg.solve(h @ p @ h.T + r, h @ p).T
        x = x + k @ (y - h @ x)
        return (x, p - k @ h @ p), x

    return lambda ys: lax.scan(step, (jnp.zeros(4, "float32"), eye), ys)[1], (normal(500, 2),)


def stencil_roll():
    def lap(a):
        return jnp.roll(a, 1, 0) + jnp.roll(a, -1, 0) + jnp.roll(a, 1, 1) + jnp.roll(a, -1, 1) - 4 * a

    def step(_, state):
        u, v = state
        uvv = u * v * v
        return u + 0.16 * lap(u) - uvv + 0.035 * (1 - u), v + 0.08 * lap(v) + uvv - 0.1 * v

    return lambda u, v: lax.fori_loop(0, 50, step, (u, v)), (uniform(256, 256), uniform(256, 256) / 4)


def nbody():
    def step(x, v, m):
        d = x[None] - x[:, None]
        v = v + 1e-3 * (d * (m * (jnp.square(d).sum(-1) + 1e-2) ** -1.5)[..., None]).sum(1)
        return x + 1e-3 * v, v

    return step, tuple(uniform(*s, dtype="float64") for s in [(1024, 3), (1024, 3), (1024,)])


def conjugate_gradient():
    m = normal(400, 400, dtype="float64")

    def solve(a, b):
        def step(state):
            x, r, p, rs = state
            ap = a @ p
            x, r = x + rs / (p @ ap) * p, r - rs / (p @ ap) * ap
            return x, r, r + r @ r / rs * p, r @ r

        return lax.while_loop(lambda s: jnp.sqrt(s[3]) > 1e-8, step, (jnp.zeros_like(b), b, b, b @ b))[0]

    return solve, (m @ m.T / 400 + 0.05 * jnp.eye(400), m[0])
