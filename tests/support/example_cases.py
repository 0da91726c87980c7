"""Inputs for the example kernels, each with its NumPy answer."""

import numpy as np

from examples.kernels import (
    attention,
    box_blur,
    conv2d,
    cube_root,
    dot_and_peak,
    histogram,
    matmul,
    momentum_step,
    norm_linear,
    q8_linear,
    running_share,
    saxpy,
    softmax,
)


def cases():
    """Yields (name, kernel, args, constants, expected). Expected ends with the arguments that change in place."""
    from math import erf

    rng = np.random.default_rng(0)
    window = np.lib.stride_tricks.sliding_window_view

    def normal(*shape, dtype=np.float32):
        return rng.standard_normal(shape).astype(dtype)

    def wide(a):
        return a.astype(np.float64)

    def soft(s):
        e = np.exp(s - s.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    x, y = normal(100_003), normal(100_003)
    yield "saxpy", saxpy, (2.5, x, y), {}, [2.5 * wide(x) + y]
    yield "dot_and_peak", dot_and_peak, (x, x), {}, [wide(x) @ x, x.argmax()]
    for m, k, n, dtype in ((67, 129, 45, np.float32), (1, 300, 70, np.float32), (96, 64, 80, np.float16)):
        a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)
        yield f"matmul {m}x{k}x{n} {a.dtype}", matmul, (a, b), {}, [wide(a) @ b]
    for shape in ((5, 1), (3, 4, 77), (2, 100_000)):
        x = normal(*shape)
        yield f"softmax {shape}", softmax, (x,), {}, [soft(wide(x))]
    x, gain, w, bias = normal(33, 96), normal(96), normal(50, 96), normal(50)
    h = (x / np.sqrt((wide(x) ** 2).mean(1, keepdims=True) + 1e-5) * gain) @ w.T + bias
    yield "norm_linear", norm_linear, (x, gain, w, bias), {}, [0.5 * h * (1 + np.vectorize(erf)(h / 2**0.5))]
    quants, scales = rng.integers(-127, 128, (50, 96), dtype=np.int8), normal(50, 3)
    yield "q8_linear", q8_linear, (x, quants, scales), {}, [x @ (quants * wide(scales).repeat(32, 1)).T]
    x, w = normal(2, 5, 13, 11), normal(7, 5, 3, 2)
    patches = window(np.pad(wide(x), ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 2), (2, 3))[:, :, ::2, ::2]
    yield "conv2d", conv2d, (x, w), {"stride": 2, "pad": 1}, [np.einsum("bcyxrs,fcrs->bfyx", patches, w)]
    for causal, queries, keys, dtype in (
        (False, 19, 70, np.float32),
        (True, 70, 45, np.float32),
        (True, 64, 64, np.float16),
    ):
        q, k, v = (normal(2, 3, n, d, dtype=dtype) for n, d in ((queries, 32), (keys, 32), (keys, 24)))
        score = wide(q) @ k.swapaxes(2, 3) / 32**0.5
        if causal:
            score = np.where(np.tri(queries, keys, dtype=bool), score, -np.inf)
        yield f"attention causal={causal} {q.dtype}", attention, (q, k, v), {"causal": causal}, [soft(score) @ v]
    p, m, g = normal(5000), normal(5000), normal(5000) + 1
    new = 0.9 * wide(m) + 0.1 * g
    yield "momentum_step", momentum_step, (p, m, g, 0.5), {}, [(wide(g) - m).sum(), p - 0.5 * new, new]
    x = rng.random(10_000, dtype=np.float32)
    yield "histogram", histogram, (x,), {"bins": 16}, [np.bincount((x * 16).astype(int), minlength=16)]
    x = normal(40, 53)
    yield "box_blur", box_blur, (x,), {"radius": 2}, [window(np.pad(wide(x), 2), (5, 5)).mean((2, 3))]
    x = rng.random((3, 9001), dtype=np.float32)
    yield "running_share", running_share, (x,), {}, [wide(x).cumsum(1) / wide(x).sum(1, keepdims=True)]
    x = rng.uniform(0.5, 1000, 999).astype(np.float32)
    yield "cube_root", cube_root, (x, 30), {}, [np.cbrt(wide(x))]


def disagreement(kernel, args, constants, expected):
    """None when the kernel gives the expected arrays, else what is wrong."""
    out = kernel(*args, **constants)
    results = [] if out is None else list(out) if isinstance(out, tuple) else [out]
    for got, want in zip([*results, *args], expected, strict=False):
        got, want = np.asarray(got), np.asarray(want)
        if got.shape != want.shape:
            return f"shape {got.shape}, expected {want.shape}"
        if want.dtype.kind != "f":
            if not np.array_equal(got, want):
                return f"{got.ravel()[:8]}, expected {want.ravel()[:8]}"
            continue
        tolerance = 3e-3 if got.dtype == np.float16 else 3e-5
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        if not np.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True):
            return f"off by {np.abs(got - want).max():.3g} at scale {scale:.3g}"
    return None
