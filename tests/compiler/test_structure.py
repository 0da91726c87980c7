"""Guards speed by the structure of plans at model sizes, since a software driver's timings say nothing of a GPU.

Each assertion holds under any good tile size.
"""

import math

import pytest

import kgen as kg
from examples import kernels, sequences, simulation
from kgen.ir.nodes import walk
from kgen.ir.target import PROFILES
from kgen.runtime.simulator import tensor_core_target
from tests.support.plans import plan_of

SQUARE = "[4096, 4096]"
VECTOR = f"f32[{2**25}]"
HEADS = "[1, 32, 4096, 64]"


class Plan:
    """A kernel compiled for a large card with tensor cores, or for a profile."""

    def __init__(self, kernel, signature, profile="device", **constants):
        plan = plan_of(kernel, signature, PROFILES.get(profile) or tensor_core_target(), **constants)
        self.dispatches = list(plan.dispatches())
        self.shaders = [dispatch.shader for dispatch in self.dispatches]
        self.sizes = [tensor.size.literal for tensor in plan.tensors]
        self.nodes = [node for shader in self.shaders for node in walk(shader.body)]

    def count(self, *ops):
        return sum(node.op in ops for node in self.nodes)

    def accesses(self, *names):
        """Loads and stores of storage buffers: all, or those named."""
        found = [n for n in self.nodes if n.op in ("load", "store") and n.attrs["buffer"].length is None]
        found = [n for n in found if not names or n.attrs["buffer"].name in names]
        assert found
        return found

    def narrowest(self, *names):
        """The fewest bytes that one access moves."""
        return min(n.attrs["buffer"].width * n.attrs["buffer"].element.itemsize for n in self.accesses(*names))

    @property
    def masks(self):
        return self.count("if", "exit_if") + sum(n.op == "load" and len(n.args) > 1 for n in self.accesses())

    @property
    def threads(self):
        """Of the widest dispatch."""
        return max(math.prod(side.literal for side in d.grid) * d.shader.threads for d in self.dispatches)

    @property
    def products_per_load(self):
        """In the loop with the most arithmetic: how often an operand from a storage buffer is used."""
        loops = [list(walk(node.body)) for node in self.nodes if node.op == "for"]
        loops = [[n for n in nodes if n.op in ("fma", "mul", "load")] for nodes in loops]
        loads = [sum(n.op == "load" and n.attrs["buffer"].length is None for n in nodes) for nodes in loops]
        products = [sum(n.op != "load" and n.type == kg.f32 for n in nodes) for nodes in loops]
        return max((a, a / b) for a, b in zip(products, loads, strict=True) if b)[1]


@pytest.fixture(params=["device", "webgpu"])
def profile(request):
    return request.param


def reduce(x, *, axis):
    axes = kg.axes(x.ndim)
    return kg.sum(x[*axes], over=axes[axis]).order(*axes[:axis], *axes[axis + 1 :])


def transpose(x):
    i, j = kg.axes(2)
    return x[i, j].order(j, i)


def cumulative(x):
    (i,) = kg.axes(1)
    return kg.cumsum(x[i], over=i).order(i)


def layer_norm(x, gain):
    r, c = kg.axes(2)
    centred = x[r, c] - kg.mean(x[r, c], over=c)
    return (centred * kg.rsqrt(kg.mean(centred**2, over=c) + 1e-5) * gain[c]).order(r, c)


def adam(p, m, v, g, rate):
    (i,) = kg.axes(1)
    m[i] = 0.9 * m[i] + 0.1 * g[i]
    v[i] = 0.99 * v[i] + 0.01 * g[i] ** 2
    p[i] -= rate * m[i] / (kg.sqrt(v[i]) + 1e-8)


def gated_layer(x, w, bias, skip):
    """A user's own product: transposed weights, and an epilogue."""
    m, n, k = kg.axes(3)
    h = kg.sum(w[n, k] * x[m, k], over=k) + bias[n]
    return (h * kg.sigmoid(h) + skip[m, n]).astype(x.dtype).order(m, n)


def head_projection(x, w):
    """Two axes on each side, and the result in another order."""
    b, t, h, e, d = kg.axes(5)
    return kg.sum(x[b, t, d] * w[h, d, e], over=d).order(b, h, t, e)


def sloped_attention(q, k, v, slopes):
    """A user's own attention: shared keys, a sliding window, a cap and a bias on the scores."""
    b, h, i, d, e = kg.axes(5)
    peak, total, acc = -1e30, 0.0, 0.0
    for j in kg.tiles(kg.maximum(i - 1023, 0), i + 1):
        score = 30 * kg.tanh(kg.sum(q[b, h, i, d] * k[b, h // 4, j, d], over=d) / 240) + slopes[h] * (j - i)
        top = kg.maximum(peak, kg.max(score, over=j))
        weight, decay = kg.exp(score - top), kg.exp(peak - top)
        total, peak = total * decay + kg.sum(weight, over=j), top
        acc = acc * decay + kg.sum(weight.astype(v.dtype) * v[b, h // 4, j, e], over=j)
    return (acc / total).order(b, i, (h, e))


@pytest.mark.parametrize(
    ("kernel", "signature"),
    [
        (kernels.saxpy, f"f32, {VECTOR}, {VECTOR}"),
        (kernels.saxpy, f"f32, f16[{2**25}], f16[{2**25}]"),
        (adam, f"{VECTOR}, {VECTOR}, {VECTOR}, {VECTOR}, f32"),
        (transpose, "f32[8192, 4096]"),
    ],
)
def test_a_map_is_one_pass_of_whole_vectors(profile, kernel, signature):
    plan = Plan(kernel, signature, profile)
    assert (len(plan.dispatches), plan.narrowest(), plan.masks, plan.count("atomic", "exchange")) == (1, 16, 0, 0)
    assert plan.count("barrier") <= (kernel is transpose)
    assert plan.threads >= 2**17


def test_a_ragged_or_uniform_length_keeps_its_vectors(profile):
    for length in (2**24 + 1, "N"):
        plan = Plan(kernels.saxpy, f"f32, f32[{length}], f32[{length}]", profile)
        assert (len(plan.dispatches), plan.narrowest()) == (1, 16)


@pytest.mark.parametrize(
    ("kernel", "signature"), [(kernels.softmax, "f32[8192, 4096]"), (layer_norm, "f32[8192, 4096], f32[4096]")]
)
def test_a_row_is_read_once_for_all_its_passes(profile, kernel, signature):
    plan = Plan(kernel, signature, profile)
    assert (len(plan.dispatches), plan.narrowest(), plan.sizes) == (1, 16, [8192 * 4096])
    assert len(plan.accesses("x")) == len(plan.accesses("out"))
    assert not any(n.op == "load" and len(n.args) > 1 for n in plan.accesses())
    # With no subgroups, each of the two reductions may take a tree through shared memory.
    assert plan.count("barrier") <= (4 if profile == "device" else 20)
    assert (plan.count("shuffle") > 0) == (profile == "device")


@pytest.mark.parametrize(("signature", "axis"), [(VECTOR, 0), ("f32[8192, 4096]", 0), (f"f32[4, {2**23}]", 1)])
def test_a_long_sum_fills_the_device_in_a_fixed_order(profile, signature, axis):
    plan = Plan(reduce, signature, profile, axis=axis)
    assert len(plan.dispatches) <= 2
    assert (plan.narrowest("x"), plan.count("atomic", "exchange")) == (16, 0)
    assert plan.threads >= 2**15
    assert sum(plan.sizes) <= 2**25 // 32


def test_a_long_scan_reads_its_input_at_most_twice(profile):
    plan = Plan(cumulative, VECTOR, profile)
    assert len(plan.dispatches) <= 3
    assert sum(any(binding.tensor == "x" for binding in d.bindings) for d in plan.dispatches) <= 2
    assert plan.narrowest("x", "out") == 16
    assert plan.threads >= 2**15
    assert sum(plan.sizes) <= 2**25 * 1.01


def test_updates_and_a_sum_share_one_pass(profile):
    plan = Plan(kernels.momentum_step, f"{VECTOR}, {VECTOR}, {VECTOR}, f32", profile)
    assert sum(any(binding.tensor in ("p", "m", "g") for binding in d.bindings) for d in plan.dispatches) == 1
    assert plan.narrowest("p", "m", "g") == 16


def test_an_f32_product_is_tiled_in_shared_memory_and_registers(profile):
    plan = Plan(kernels.matmul, f"f32{SQUARE}, f32{SQUARE}", profile)
    assert (len(plan.dispatches), plan.count("matrix_multiply"), plan.narrowest("out")) == (1, 0, 16)
    assert plan.narrowest() >= 8
    assert plan.shaders[0].shared_bytes > 0
    assert plan.products_per_load >= 64
    assert 1 <= plan.count("barrier") <= 4
    # The fetch of the next slab may be guarded, but no store is.
    assert not any(inner in plan.accesses("out") for n in plan.nodes if n.op == "if" for inner in walk(n.body))


def test_a_product_with_few_outputs_splits_its_sum():
    plan = Plan(kernels.matmul, "f32[64, 16384], f32[16384, 64]")
    assert len(plan.dispatches) == 2
    assert plan.threads >= 2**12


@pytest.mark.parametrize(
    ("kernel", "signature"),
    [
        (kernels.matmul, f"f16{SQUARE}, f16{SQUARE}"),
        (gated_layer, f"f16{SQUARE}, f16{SQUARE}, f32[4096], f16{SQUARE}"),
        (head_projection, "f16[4, 1024, 4096], f16[32, 4096, 128]"),
        (kernels.q8_linear, f"f16{SQUARE}, i8{SQUARE}, f16[4096, 128]"),
    ],
)
def test_any_f16_product_is_one_dispatch_on_matrix_units(kernel, signature):
    plan = Plan(kernel, signature)
    assert plan.count("matrix_multiply") > 0
    assert (len(plan.dispatches), plan.sizes, plan.count("atomic", "exchange")) == (1, [4096**2], 0)
    assert plan.narrowest("a", "b", "x", "w") >= 8


def test_a_user_s_f32_product_is_tiled_too(profile):
    plan = Plan(gated_layer, f"f32{SQUARE}, f32{SQUARE}, f32[4096], f32{SQUARE}", profile)
    assert len(plan.dispatches) == 1
    assert plan.narrowest("x", "w") >= 8
    assert plan.products_per_load >= 64


def test_a_norm_fuses_into_its_product():
    plan = Plan(kernels.norm_linear, f"f32{SQUARE}, f32[4096], f32{SQUARE}, f32[4096]")
    assert len(plan.dispatches) <= 2
    assert sum(plan.sizes) <= 4096**2 + 4096


def test_a_quantised_matrix_times_a_vector_streams_its_weights():
    plan = Plan(kernels.q8_linear, "f32[1, 4096], i8[49152, 4096], f16[49152, 128]")
    assert (len(plan.dispatches), plan.sizes) == (1, [49152])
    assert plan.narrowest("quants") >= 8
    assert plan.threads >= 2**17


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_convolution_makes_no_matrix_of_patches(dtype):
    plan = Plan(kernels.conv2d, f"{dtype}[32, 128, 56, 56], {dtype}[128, 128, 3, 3]", pad=1)
    # Room for the result and a repacked copy of each input. The patches would be nine times the image.
    assert sum(plan.sizes) <= 2.5 * 32 * 128 * 56 * 56
    assert len(plan.dispatches) <= 3
    assert plan.count("matrix_multiply") > 0 if dtype == "f16" else plan.products_per_load >= 16


@pytest.mark.parametrize(("batch", "dispatches"), [(1, 1), (32, 3)])
def test_only_a_large_convolution_is_worth_repacking_for_matrix_units(batch, dispatches):
    plan = Plan(kernels.conv2d, f"f16[{batch}, 128, 56, 56], f16[128, 128, 3, 3]", pad=1)
    assert len(plan.dispatches) == dispatches
    assert batch == 1 or plan.narrowest("packed_x#3", "packed_w#4") == 16


@pytest.mark.parametrize(
    ("kernel", "signature", "constants"),
    [
        (kernels.attention, f"f32{HEADS}, f32{HEADS}, f32{HEADS}", {}),
        (kernels.attention, f"f16{HEADS}, f16{HEADS}, f16{HEADS}", {"causal": True}),
        (sloped_attention, f"f16{HEADS}, f16[1, 8, 4096, 64], f16[1, 8, 4096, 64], f32[32]", {}),
    ],
)
def test_attention_keeps_its_scores_out_of_memory(kernel, signature, constants):
    plan = Plan(kernel, signature, **constants)
    assert (len(plan.dispatches), plan.sizes) == (1, [32 * 4096 * 64])
    assert plan.narrowest("k", "v") >= 8
    assert (plan.count("matrix_multiply") > 0) == signature.startswith("f16")
    assert plan.shaders[0].shared_bytes > 0


def test_a_loop_that_needs_no_neighbours_stays_in_its_shader():
    assert len(Plan(kernels.cube_root, f"{VECTOR}, i32").dispatches) == 1
    assert len(Plan(simulation.mandelbrot, "f32[4096], f32[4096], i32").dispatches) == 1


def test_a_recurrence_over_time_is_parallel():
    plan = Plan(
        sequences.selective_scan, "f32[1, 65536, 4], f32[1, 65536, 4], f32[4, 16], f32[1, 65536, 16], f32[1, 65536, 16]"
    )
    assert plan.threads >= 2**15


def covariance(x):
    n, i, j = kg.axes(3)
    left, right = (x[n, c] - kg.mean(x[n, c], over=n) for c in (i, j))
    return kg.mean(left * right, over=n).order(i, j)


def test_a_mean_along_two_axes_is_taken_once():
    readers = [s for s in Plan(covariance, "f32[200000, 256]").shaders if any(b.name == "x" for b in s.buffers)]
    assert len(readers) == 2


def linear_and_residual(x, w, residual):
    m, n, k = kg.axes(3)
    return (kg.sum(x[m, k] * w[n, k], over=k) + residual[m, n]).astype(kg.f16).order(m, n)


def test_a_small_product_with_a_long_sum_is_one_dispatch_that_fills_the_device():
    plan = Plan(linear_and_residual, "f16[128, 3072], f16[768, 3072], f16[128, 768]")
    assert len(plan.dispatches) == 1 and plan.threads >= 132 * 128


def test_an_epilogue_on_matrix_units_moves_whole_vectors_and_shuffles_nothing():
    plan = Plan(linear_and_residual, "f16[4096, 768], f16[768, 768], f16[4096, 768]")
    assert plan.narrowest() == 16 and plan.count("shuffle") == 0


def resampled(x, *, shift):
    place = kg.arange(2 * x.shape[0])
    return x[kg.floor(kg.maximum((place + 0.5) / 2 - 0.5, 0) + shift).astype(kg.i32)].order(place)


@pytest.mark.parametrize(("shift", "is_checked"), [(0, False), (0.7, False), (0.75, True), (-0.01, True)])
def test_an_index_from_floats_is_checked_only_if_it_can_leave_its_tensor(shift, is_checked):
    assert bool(plan_of(resampled, "f32[1000]", PROFILES["webgpu"], shift=shift).faults) == is_checked


@pytest.mark.parametrize(("mask", "is_checked"), [(3, False), (4, True), (-4, True)])
def test_a_tuple_is_checked_only_if_its_index_can_be_outside(mask, is_checked):
    def shares(codes):
        (i,) = kg.axes(1)
        return (0, 3, 1, 2)[codes[i] & mask].order(i)

    assert bool(plan_of(shares, "i32[4096]", PROFILES["webgpu"]).faults) == is_checked


def test_a_hidden_layer_is_stored_in_its_narrow_type_and_read_along_its_rows():
    def two_layers(x, first, second):
        m, k, h, n = kg.axes(4)
        hidden = kg.maximum(kg.sum(x[m, k] * first[h, k], over=k), 0).astype(kg.f16)
        return kg.sum(hidden * second[n, h], over=h).astype(kg.f16).order(m, n)

    plan = plan_of(two_layers, "f16[8192, 1024], f16[2048, 1024], f16[1024, 2048]", tensor_core_target())
    assert sorted((t.dtype == kg.f16, *(n.literal for n in t.shape)) for t in plan.tensors) == [
        (True, 8192, 1024),
        (True, 8192, 2048),
    ]


@pytest.mark.parametrize("index", [lambda o, c: o // 64 * 128 + c, lambda o, c: (o + 1) % 4 * 128 + c])
def test_a_product_in_groups_runs_on_matrix_units(index):
    def grouped(x, w):
        m, o, c = kg.axes(3)
        return kg.sum(x[m, index(o, c)] * w[o, c], over=c).astype(kg.f16).order(m, o)

    (dispatch,) = Plan(grouped, "f16[16384, 512], f16[256, 128]").dispatches
    assert "f16 matrices" in dispatch.schedule


def test_rounds_of_cyclic_shifts_grow_a_shader_in_line_with_their_number():
    def crossed(vectors, *, rounds):
        n, i = kg.axes(2)
        v = vectors[n, i]
        for _ in range(rounds):
            v = v.at(i, (i + 1) % 3) * v.at(i, (i + 2) % 3) - v.at(i, (i - 1) % 3) / kg.sum(v * v, over=i)
        return v.order(n, i)

    four, eight = (Plan(crossed, "f32[1000000, 3]", rounds=rounds) for rounds in (4, 8))
    assert len(eight.nodes) < 2 * len(four.nodes)
    assert len(eight.dispatches) == 1


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_product_that_is_reduced_along_a_side_fills_the_device_and_is_never_stored(dtype):
    def best_matches(queries, keys):
        i, j, d = kg.axes(3)
        return kg.max(kg.sum(queries[i, d] * keys[j, d], over=d), over=j).order(i)

    plan = Plan(best_matches, f"{dtype}[2048, 512], {dtype}[65536, 512]")
    assert plan.threads >= 2**16 and max(plan.sizes) <= 2**18


def test_each_thread_of_a_warped_picture_takes_its_own_taps():
    def blurred_warp(picture, flow):
        (y, x), i, j = kg.axes(2), kg.arange(3), kg.arange(3)
        row, column = (kg.floor(flow[y, x, k]).astype(kg.i32) for k in range(2))
        return kg.mean(picture.get(row + i, column + j, mode="clamp"), over=(i, j)).order(y, x)

    plan = Plan(blurred_warp, f"f32{SQUARE}, f32[2048, 2048, 2]")
    assert len(plan.accesses("picture")) >= 9 and plan.count("shuffle", "barrier") == 0


def test_taps_at_places_rounded_from_floats_are_not_unrolled_as_a_stencil():
    def shrunk(pictures, weights):
        (n, i, j), y, x = kg.axes(3), kg.arange(400), kg.arange(400)
        row, column = (kg.floor(at * 2.5).astype(kg.i32) for at in (y, x))
        return kg.sum(weights[i, j] * pictures.get(n, row + i, column + j, fill=0), over=(i, j)).order(n, y, x)

    assert len(Plan(shrunk, "f32[24, 1000, 1000], f32[10, 10]").accesses("pictures")) < 200


def test_a_loop_with_a_break_and_many_elements_is_never_given_to_the_host():
    def probe(keys, table, payloads):
        (row,) = kg.axes(1)
        slot, found = (keys[row] * 1540483477 >> 7) % table.shape[0], -1
        for _ in range(10):
            if table[slot] == keys[row]:
                found = payloads[slot]
                break
            if table[slot] < 0:
                break
            slot = (slot + 1) % table.shape[0]
        return found.order(row)

    assert len(Plan(probe, "i32[15000000], i32[3000017], i32[3000017]").dispatches) == 1
