"""The simulator gives the answers of sound shaders, and names the fault in unsound ones."""

import struct
from dataclasses import replace

import numpy as np
import pytest

from kgen.ir.emit import Emitter
from kgen.ir.pointwise import from_storage, to_storage
from kgen.ir.target import PROFILES
from kgen.ir.thread import Buffer, Shader, Uniform
from kgen.ir.types import Vector, boolean, carrier, f32, i32, i64, u32
from kgen.runtime.simulator import SimulationError, SimulatorBackend, tensor_core_target

ROOMY = replace(tensor_core_target(), features=tensor_core_target().features | {"addresses"})


class Program(Emitter):
    """A shader under construction, with the arrays that its buffers start from."""

    def __init__(self, threads=8):
        super().__init__()
        self.shader, self.arrays = Shader("test", threads, [], [], [], self.root), []
        self.thread, self.group = self.builtin("thread"), self.builtin("group_x")
        self.index = self.op("add", self.op("mul", self.group, threads), self.thread)

    def bind(self, data, access="read", width=1, dtype=i32):
        """`data` is an array, or a count of uninitialised elements."""
        self.shader.buffers.append(Buffer(f"b{len(self.arrays)}", dtype, width, access))
        self.arrays.append(data)
        return self.shader.buffers[-1]

    def share(self, length, dtype=i32, width=1, access="write"):
        self.shader.shared.append(Buffer(f"s{len(self.shader.shared)}", dtype, width, access, length))
        return self.shader.shared[-1]

    def int(self, value):
        return self.const(value, i32)

    def barrier(self, storage=False):
        self.add("barrier", storage=storage)

    def run(self, x=1, y=1, target=ROOMY, width=None, uniforms=b"", result=np.int32, count=None, **options):
        """The last buffer afterwards."""
        backend = SimulatorBackend(target, width, **options)
        sizes = [4 * a if isinstance(a, int) else a.nbytes for a in self.arrays]
        buffers = [backend.allocate(size + -size % 16) for size in sizes]
        for buffer, array in zip(buffers, self.arrays, strict=True):
            if not isinstance(array, int):
                backend.write(buffer, array.ravel().view(np.uint8))
        backend.launch(backend.build(self.shader), buffers, None, uniforms, x, y)
        out = np.empty(count or sizes[-1], np.uint8)
        backend.read(buffers[-1], 0, out)
        return out.view(result)


def ints(*args):
    return np.arange(*args, dtype=np.int32)


def fails(text):
    return pytest.raises(SimulationError, match=text)


def test_grid_uniforms_and_guards_over_several_batches():
    p, n = Program(64), 70_001
    p.shader.uniforms += [Uniform("n", i32), Uniform("big", i64)]
    source, out = p.bind(ints(n)), p.bind(n, "write")
    index = p.op("add", p.index, p.op("mul", p.builtin("group_y"), 64 * 100))
    p.add("exit_if", None, p.op("le", p.pure("uniform", i32, name="n"), index))
    high = p.convert(p.op("shr", p.pure("uniform", i64, name="big"), 40), i32)
    p.store(out, index, p.op("add", p.load(source, p.op("sub", index, 1), p.op("lt", 0, index)), high))
    assert (p.run(100, 11, uniforms=struct.pack("iq", n, 3 << 40)) == np.maximum(ints(n) - 1, 0) + 3).all()


def test_each_thread_loops_for_itself():
    p = Program()
    out, total = p.bind(24, "write"), p.var(p.int(0))
    with p.count(p.int(1), p.index, 2) as counter:
        fresh = p.var(counter)
        with p.loop():
            p.add("break_if", None, p.op("le", p.get(fresh), 0))
            p.set(total, p.op("add", p.get(total), 1))
            p.set(fresh, p.op("sub", p.get(fresh), 1))
    p.store(out, p.index, p.get(total))
    assert p.run(3).tolist() == [sum(range(1, n, 2)) for n in range(24)]


@pytest.mark.parametrize("width", [4, 8, 16, 32, 64, 128])
def test_subgroup_sum_at_every_width(width):
    p = Program(256)
    total, out = p.load(p.bind(ints(256)), p.thread), p.bind(np.zeros(1, np.int32), "atomic")
    for bit in range(width.bit_length() - 1):
        total = p.op("add", total, p.add("shuffle", i32, total, mask=1 << bit))
    with p.when(p.op("eq", p.builtin("lane"), p.op("sub", p.builtin("subgroup_width"), 1))):
        p.add("atomic", None, p.int(0), total, buffer=out, kind="add")
    assert p.run(width=width).tolist() == [32640]


def rotate(barriers, rounds_by_group):
    p = Program()
    out, tile, value = p.bind(24, "write"), p.share(8), p.var(p.index)
    with p.count(p.int(0), p.op("add", p.group, 1) if rounds_by_group else p.int(2)):
        p.store(tile, p.thread, p.get(value))
        if "before the read" in barriers:
            p.barrier()
        p.set(value, p.load(tile, p.op("rem", p.op("add", p.thread, 1), 8)))
        if "after the read" in barriers:
            p.barrier()
    p.store(out, p.index, p.get(value))
    return p.run(3)


@pytest.mark.parametrize("by_group", [False, True])
def test_every_needed_barrier_is_missed(by_group):
    want = [8 * g + (t + (g + 1 if by_group else 2)) % 8 for g in range(3) for t in range(8)]
    assert rotate(["before the read", "after the read"], by_group).tolist() == want
    with fails("race: the load of s0 .* thread 0 .* a write .* thread 1"):
        rotate(["after the read"], by_group)
    with fails("race: the store of s0 .* a read"):
        rotate(["before the read"], by_group)


def test_a_barrier_orders_only_the_workgroups_that_pass_it():
    p = Program()
    tile = p.share(8)
    p.store(tile, p.thread, p.thread)
    with p.when(p.op("ne", p.group, 1)):
        p.barrier()
    p.store(p.bind(24, "write"), p.index, p.load(tile, p.op("xor", p.thread, 1)))
    with fails(r"race.*workgroup \(1, 0\)"):
        p.run(3)


@pytest.mark.parametrize(("storage", "distance", "sound"), [(True, 1, True), (False, 1, False), (True, 8, False)])
def test_only_a_storage_barrier_orders_storage_and_only_in_a_workgroup(storage, distance, sound):
    p = Program()
    data = p.bind(ints(16), "write")
    other = p.load(data, p.op("xor", p.index, distance))
    p.barrier(storage)
    p.store(data, p.index, other)
    if sound:
        assert (p.run(2) == ints(16) ^ 1).all()
    else:
        with fails("race"):
            p.run(2)


@pytest.mark.parametrize(("reader", "writer"), [(0, 299), (299, 0)])
def test_races_between_distant_workgroups(reader, writer):
    p = Program(256)
    data = p.bind(ints(4), "write")
    with p.when(p.op("eq", p.group, reader)):
        p.load(data, p.int(2))
    with p.when(p.op("eq", p.group, writer)):
        p.store(data, p.int(2), p.int(7))
    with fails("race"):
        p.run(300)


def test_a_reader_among_several_may_not_write():
    p = Program()
    data = p.bind(ints(4), "write")
    value = p.load(data, p.int(0))
    with p.when(p.op("eq", p.thread, 7)):
        p.store(data, p.int(0), p.op("add", value, 1))
    with fails("race.*several threads"):
        p.run()


@pytest.mark.parametrize("at_once", [False, True])
def test_stores_to_one_place(at_once):
    def program(same, shared=False):
        p = Program(2)
        out = p.bind(1, "write")
        for condition in [None] if at_once else [p.op("eq", p.thread, n) for n in (0, 1)]:
            with p.when(condition):
                place = (p.shader.shared or [p.share(1)])[0] if shared else out
                p.store(place, p.int(0), p.int(5) if same else p.thread)
        return p

    assert program(same=True).run(2).tolist() == [5]
    assert program(same=False).run(duplicate_stores=True)[0] in (0, 1)
    with fails("race"):
        program(same=False).run()
    with fails("race"):
        program(same=False, shared=True).run(duplicate_stores=True)


@pytest.mark.parametrize("retries", [False, True])
def test_exchange_counts_every_thread_only_if_it_is_tried_again(retries):
    p = Program()
    out = p.bind(np.zeros(2 if retries else 16, np.int32), "atomic")
    index = p.op("and", p.index, 1) if retries else p.index
    with p.loop():
        old = p.load(out, index)
        stored = p.add("exchange", boolean, index, old, p.op("add", old, 1), buffer=out)
        p.add("break_if", None, stored if retries else p.const(True, boolean))
    assert (p.run(2).sum() == 16) == retries


@pytest.mark.parametrize("use", ["discarded", "the stored value", "the address", "the condition", "the guard"])
@pytest.mark.parametrize("shared", [False, True])
def test_uninitialised_memory_raises_only_when_it_is_used(shared, use):
    p = Program()
    source, out = p.share(8) if shared else p.bind(8), p.bind(ints(8), "write")
    value = p.op("and", p.op("add", p.load(source, p.thread), 1), 7)
    if use == "discarded":
        p.store(out, p.thread, p.select(p.op("lt", p.thread, 0), value, 3))
        assert p.run().tolist() == [3] * 8
        return
    with p.when(p.op("lt", value, 3) if use == "the condition" else None):
        p.load(out, p.thread, p.op("lt", value, 3) if use == "the guard" else None)
        index = value if use == "the address" else p.thread
        p.store(out, index, p.op("mul", p.convert(p.convert(value, f32), i32), 3) if "stored" in use else p.thread)
    with fails(f"{use} is undefined.*uninitialised memory, read by the load of {source.name}"):
        p.run()


@pytest.mark.parametrize("byte", [0, 1])
def test_the_padding_of_a_packed_word(byte):
    p = Program(1)
    word = p.load(p.bind(np.arange(5, dtype=np.uint8), dtype=u32), p.int(1))
    element = p.op("shr", p.bitcast(p.op("shl", word, 24 - 8 * byte), i32), 24)
    p.store(p.bind(1, "write"), p.int(0), element)
    if byte == 0:
        assert p.run().tolist() == [4]
    else:
        with fails("undefined.*uninitialised"):
            p.run()


@pytest.mark.parametrize("is_guarded", [False, True])
def test_uninitialised_memory_that_is_copied_raises_when_it_is_read_back(is_guarded):
    p = Program()
    value = p.load(p.bind(8), p.thread)
    p.store(p.bind(ints(8), "write"), p.thread, p.select(p.op("lt", p.thread, 5), value, 0) if is_guarded else value)
    with fails("stored at byte 0 is undefined.*uninitialised memory"):
        p.run()


def test_padding_may_be_copied_but_not_read_back():
    p = Program(2)
    p.store(p.bind(8, "write", 4), p.thread, p.load(p.bind(ints(5), width=4), p.thread))
    p.shader.buffers.reverse(), p.arrays.reverse()
    assert p.run(count=20).tolist() == [0, 1, 2, 3, 4]
    with fails("byte 20 is undefined.*uninitialised"):
        p.run()


@pytest.mark.parametrize("cleared", [False, True])
def test_atomics_on_fresh_memory(cleared):
    p = Program(4)
    out, shift = p.bind(1, "atomic", dtype=u32), p.convert(p.op("mul", p.thread, 8), u32)
    if cleared:
        p.add("atomic", None, p.int(0), p.op("not", p.op("shl", p.const(255, u32), shift)), buffer=out, kind="and")
    value = p.op("shl", p.convert(p.thread, u32), shift)
    p.add("atomic", None, p.int(0), value, buffer=out, kind="or" if cleared else "add")
    if cleared:
        assert p.run(result=np.uint8).tolist() == [0, 1, 2, 3]
    else:
        with fails("uninitialised"):
            p.run()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda p, x: p.op("div", p.int(7), x), "divisor"),
        (lambda p, x: p.op("rem", p.op("sub", x, 1), 3), "negative dividend"),
        (lambda p, x: p.op("shl", x, p.convert(p.op("sub", 32, x), u32)), "shift"),
        (lambda p, x: p.convert(p.op("div", 1.0, p.convert(x, f32)), i32), "does not fit i32"),
        (lambda p, x: p.bitcast(p.op("max", p.op("sqrt", p.convert(p.op("sub", x, 1), f32)), 0.0), i32), "NaN"),
    ],
)
def test_undefined_results(make, reason):
    def program(discard):
        p = Program()
        value = make(p, p.thread)
        p.store(p.bind(8, "write"), p.thread, p.select(p.op("eq", p.thread, 0), 9, value) if discard else value)
        return p

    assert program(discard=True).run()[0] == 9
    with fails(f"undefined.*thread 0.*{reason}"):
        program(discard=False).run()


def test_halves_and_bit_counts():
    x = np.array([1.0007, 2051, 65520, -0.1], np.float32)
    p = Program(4)
    value = p.load(p.bind(x, dtype=f32), p.thread)
    word = p.pure("pack_half", u32, p.const(0, f32), value)
    back = p.extract(p.pure("unpack_half", Vector(f32, 2), word), 1)
    counts = [p.convert(p.op(op, p.convert(p.thread, u32)), f32) for op in ("clz", "popcount")]
    p.store(p.bind(16, "write", 4, f32), p.thread, p.vector([back, *counts, p.op("fma", value, 2.0, 1.0)]))
    want = [[1.0009765625, 2052, np.inf, np.float16(-0.1)], [32, 31, 30, 30], [0, 1, 1, 2], x * 2 + 1]
    assert (np.array(want, np.float32) == p.run(result=np.float32).reshape(4, 4).T).all()


@pytest.mark.parametrize(("shift", "address"), [(1, 8), (-1, -1)])
@pytest.mark.parametrize("shared", [False, True])
def test_addresses_out_of_range(shared, shift, address):
    p = Program()
    out = p.bind(8, "write")
    p.store(p.share(8) if shared else out, p.op("add", p.thread, shift), p.thread)
    with fails(f"address {address} is out of range for 8 items"):
        p.run(2)


@pytest.mark.parametrize("fault", ["if", "exit", "loop", "shuffle"])
def test_divergence(fault):
    p = Program()
    p.bind(1)
    some = p.op("lt", p.thread, 4)
    if fault == "exit":
        p.add("exit_if", None, some)
    with p.count(p.int(0), p.thread) if fault == "loop" else p.when(None if fault == "exit" else some):
        p.add("shuffle", i32, p.thread, mask=1) if fault == "shuffle" else p.barrier()
    with fails("divergent"):
        p.run(width=8)
    if fault == "shuffle":
        p.run(width=4)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda p: setattr(p.shader, "threads", 256), "max_threads"),
        (lambda p: p.share(4097), "shared_bytes"),
        (lambda p: [p.bind(1) for _ in range(4)], "max_bindings"),
        (lambda p: p.add("shuffle", i32, p.thread, mask=1), "subgroups"),
        (lambda p: p.const(1, i64), "i64"),
        (lambda p: setattr(p.shader, "addressed", True), "addresses"),
        (lambda p: p.bind(2**28 + 4), "max_buffer_bytes"),
        (lambda p: None, "max_groups"),
    ],
)
def test_limits(change, problem):
    p = Program()
    p.bind(1)
    change(p)
    with fails(problem):
        p.run(65536, target=PROFILES["vulkan1.3"])


@pytest.mark.parametrize("addressed", [False, True])
def test_a_binding_sees_one_page_and_an_address_everything(addressed):
    backend = SimulatorBackend(replace(ROOMY, limits=replace(ROOMY.limits, max_binding_bytes=256)))
    p = Program(1)
    p.shader.addressed, p.shader.uniforms = addressed, [Uniform("at", i32)]
    value = p.load(p.bind(None), p.pure("uniform", i32, name="at"))
    p.store(p.bind(None, "write"), p.int(0), value)
    source, out, pipeline = backend.allocate(1024), backend.allocate(16), backend.build(p.shader)
    backend.write(source, ints(256).view(np.uint8))

    def fetch(index, start=256):
        backend.launch(pipeline, [source, out], [start, 0], struct.pack("i", index), 1, 1)
        backend.read(out, 0, got := np.empty(4, np.uint8))
        return got.view(np.int32)[0]

    assert fetch(63) == 127
    if addressed:
        assert fetch(64) == 128
    else:
        with fails("out of range"):
            fetch(64)
        with fails("no multiple of 256"):
            fetch(0, 16)
        with fails("binds one written buffer"):
            backend.launch(pipeline, [source, source], [0, 512], bytes(4), 1, 1)
    backend.free(source)
    with fails("freed"):
        fetch(0)


def matrix_program(unit, transposed, from_elements=False, barrier=True):
    """Two subgroups each multiply their own `a` by one `b`, twice over."""
    rng, depth, dtype = np.random.default_rng(0), unit.a.columns, unit.operand
    a, b = (rng.integers(-9, 9, shape).astype(f"{carrier(dtype).kind}4") for shape in ((32, depth), (depth, 16)))
    data = to_storage(np.concatenate([a.ravel(), (b.T if transposed else b).ravel()]), dtype)
    p, items, total = Program(64), data.nbytes // 16, unit.c.element
    p.shader.subgroup_width = 32
    source, tile = p.bind(data, width=4, dtype=u32), p.share(items, u32, 4)
    with p.count(p.thread, p.int(items), 64) as item:
        p.store(tile, item, p.load(source, item))
    if barrier:
        p.barrier()
    subgroup, lane = p.op("div", p.thread, 32), p.builtin("lane")

    def place(element):
        """In a row-major 32 x 16 matrix, by the documented map of NVIDIA's fragments."""
        row = p.op("add", p.op("mul", subgroup, 16), p.op("add", p.op("div", lane, 4), 8 * (element >> 1 & 1)))
        column = p.op("add", p.op("mul", p.op("rem", lane, 4), 2), (element & 1) + 8 * (element >> 2))
        return p.op("add", p.op("mul", row, 16), column)

    if from_elements:
        wide = p.bind(a + np.float32(1e-4) * np.sign(a), dtype=f32)
        left = p.add("matrix", unit.a, *(p.load(wide, place(n)) for n in range(8)))
    else:
        left = p.add("matrix_load", unit.a, p.op("mul", subgroup, 32), buffer=tile, stride=2, transposed=False)
    stride = 2 if transposed else dtype.itemsize
    right = p.add("matrix_load", unit.b, p.int(64), buffer=tile, stride=stride, transposed=transposed)
    sums = p.var(p.add("matrix", unit.c, *[p.const(1, total)] * 8))
    with p.count(p.int(0), p.op("add", subgroup, 1)):
        p.set(sums, p.add("matrix_multiply", unit.c, left, right, p.get(sums)))
    out = p.bind(512, "write", dtype=total)
    for n in range(8):
        p.store(out, place(n), p.extract(p.get(sums), n))
    assert (from_storage(data, dtype)[: a.size] == a.ravel()).all()
    return p, (a @ b * np.repeat([[1], [2]], 16, 0) + 1).ravel()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("unit", ROOMY.matrix_units, ids=lambda unit: unit.operand.name)
def test_matrix_products(unit, transposed):
    for from_elements in {False, unit.a_map is not None}:
        p, want = matrix_program(unit, transposed, from_elements)
        assert (p.run(2, result=f"{unit.c.element.kind}4") == want).all()
    with fails("race: the matrix_load"):
        matrix_program(unit, transposed, barrier=False)[0].run()
    with fails("no matrix unit"):
        matrix_program(unit, transposed)[0].run(target=replace(ROOMY, matrix_units=()))
