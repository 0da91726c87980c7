"""Other libraries' arrays, an application's wgpu device, other processes, logging and type checking."""

import array
import copy
import gc
import importlib
import logging
import os
import pickle
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kgen as kg
from kgen import nn
from tests.support import judges, peers
from tests.support.devices import IMPORT_PATH, open_device
from tests.test_docs import python_blocks

ROOT = Path(__file__).parents[2]


@kg.kernel
def double(x):
    every = kg.axes(x.ndim)
    return (2 * x[*every]).order(*every)


@kg.kernel
def accumulate(into, x):
    (i,) = kg.axes(1)
    into[i] += x[i]


class OnlyDLPack:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return np.float32([1, 2])


class OnAnotherGpu:
    def __dlpack__(self, **_):
        raise BufferError("it is on a GPU")


@pytest.fixture(params=["cpu", "wgpu"])
def somewhere(request):
    with open_device(request.param):
        yield


def python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": IMPORT_PATH, "KGEN_DEVICE": "wgpu"}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_inputs_through_each_protocol(somewhere):
    strided = np.int16([1, 0, 2, 0])[::2]
    for given in array.array("f", [1, 2]), b"\1\2", memoryview(strided), OnlyArray(), OnlyDLPack(strided):
        assert double(given).tolist() == [2, 4] and kg.asarray(given).tolist() == [1, 2]
    with pytest.raises(kg.ShapeError, match="x cannot be read as an array: it is on a GPU"):
        double(OnAnotherGpu())


def test_a_write_reaches_shared_memory_or_is_refused(somewhere):
    ones, numbers, exported = np.ones(2, "f4"), array.array("f", [1, 2]), np.float32([1, 2])
    accumulate(numbers, ones)
    accumulate(OnlyDLPack(exported), ones)
    assert numbers.tolist() == exported.tolist() == [2, 3]
    for given, text in (OnlyArray(), "which is a OnlyArray"), (b"\1\2", "read-only"):
        with pytest.raises(kg.ShapeError, match=text):
            accumulate(given, np.ones(2, "u1"))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int32", "uint8", "bool"])
def test_an_array_exports_a_copy_through_dlpack(somewhere, name):
    torch, dtype = peers.torch(), kg.bf16 if name == "bfloat16" else np.dtype(name)
    x = kg.asarray([[0, 1, 0], [1, 1, 0]], dtype)
    for ours in x, x.T[::-1], x[0, 1], x[:0], x * x:
        tensor = torch.from_dlpack(ours)
        assert (tensor.dtype, tensor.shape) == (getattr(torch, name), ours.shape)
        assert tensor.tolist() == ours.astype(kg.f32).tolist()
        tensor.zero_()
    assert x.astype(kg.i32).sum().item() == 3
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(x, copy=False)


def test_the_custom_op_of_the_docs(on_the_oracle, tmp_path):
    torch, page = peers.torch(), Path(kg.__file__).parents[1] / "docs/interop.md"
    (code,) = [block.code for block in python_blocks(page.read_text()) if "custom_op" in block.code]
    (tmp_path / "op.py").write_text(code)
    names = runpy.run_path(str(tmp_path / "op.py"))
    points, centres = names["points"], names["centres"].detach().requires_grad_()
    (points[:, None] - centres).norm(dim=2).min(1)[0].sum().backward()
    torch.testing.assert_close(names["centres"].grad, centres.grad, atol=1e-4, rtol=0)
    assert names["nearest"](points.to("meta"), centres.to("meta")).shape == (100,)
    for op in "nearest", "nearest_backward":
        torch.library.opcheck(
            names[op], (points, centres) if op == "nearest" else (points[:, 0], points, centres.detach())
        )
    # This backend traces the forward and the backward graph as the default one does, but needs no C++ compiler.
    loss = torch.compile(lambda p, c: names["nearest"](p * 2, c).square().sum(), fullgraph=True, backend="aot_eager")
    for count in 100, 37:
        expected = (points[:count, None] * 2 - centres).square().sum(2).min(1)[0].sum()
        gradients = [torch.autograd.grad(each, centres) for each in (loss(points[:count], centres), expected)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def test_pytorch_tensors():
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        judges.unavailable("PyTorch is not installed")
    with kg.device("cpu"):
        x = torch.arange(6.0).reshape(2, 3)
        assert double(x.T).tolist() == (2 * x.T).tolist()
        halves = double(x.bfloat16())
        assert halves.dtype == ml_dtypes.bfloat16 and halves.tolist() == (2 * x).tolist()
        accumulate(x[0], x[1])
        assert x[0].tolist() == [3, 5, 7]
        for given, text in (x.requires_grad_(), "detach"), (torch.tensor([1j]).conj().imag, "resolve_neg"):
            with pytest.raises(kg.ShapeError, match=text):
                double(given)


@pytest.fixture(scope="module")
def theirs():
    open_device("wgpu")
    import wgpu

    adapter = wgpu.gpu.request_adapter_sync()
    return adapter.request_device_sync(required_limits={"max-compute-workgroup-storage-size": 20000})


def buffer_of(theirs, values, usage="STORAGE|COPY_SRC|COPY_DST"):
    return theirs.create_buffer_with_data(data=np.float32(values), usage=usage)


def test_work_on_an_application_s_buffer_is_in_order_with_its_own(theirs):
    device, buffer = kg.device(theirs), buffer_of(theirs, range(8))
    assert device is kg.device(theirs) and device.limits.shared_bytes == 20000
    x = kg.from_wgpu(buffer, kg.f32, 4, offset=16)
    assert x.device is device
    accumulate(x, np.ones(4, "f4"))
    assert theirs.queue.read_buffer(buffer).cast("f").tolist() == [0, 1, 2, 3, 5, 6, 7, 8]
    before, pointwise = double(x), x * 2
    theirs.queue.write_buffer(buffer, 16, np.float32([50]))
    assert before.tolist() == pointwise.tolist() == [10, 12, 14, 16] and x.tolist() == [50, 6, 7, 8]
    accumulate(kg.from_wgpu(buffer, "f32", 3, offset=4), kg.from_wgpu(buffer, "f32", 3))
    assert theirs.queue.read_buffer(buffer).cast("f").tolist()[:4] == [0, 1, 3, 5]


def test_a_wrapped_buffer_lives_as_long_as_its_arrays(theirs):
    buffer = buffer_of(theirs, range(4))
    x, alive = kg.from_wgpu(buffer, kg.f32, (2, 2)), weakref.ref(buffer)
    del buffer
    assert double(x).tolist() == [[0, 2], [4, 6]]
    del x
    kg.device(theirs).synchronize()
    gc.collect()
    assert alive() is None


def test_an_unusable_buffer_is_refused_and_the_device_goes_on(theirs):
    destroyed, unreadable = buffer_of(theirs, range(4)), kg.from_wgpu(buffer_of(theirs, range(4), "STORAGE"), kg.f32, 4)
    gone = kg.from_wgpu(destroyed, kg.f32, 4)
    double(gone)
    destroyed.destroy()
    mapped = theirs.create_buffer(size=16, usage="STORAGE", mapped_at_creation=True)
    for attempt, text in (
        (lambda: double(gone), "destroyed"),
        (gone.numpy, "destroyed"),
        (unreadable.numpy, "COPY_SRC"),
        (lambda: double(kg.from_wgpu(mapped, kg.f32, 4)), "mapped"),
        (lambda: kg.from_wgpu(buffer_of(theirs, range(4), "VERTEX"), kg.f32, 4), "STORAGE"),
        (lambda: kg.from_wgpu(buffer_of(theirs, range(5)), kg.f32, 5), "buffer of 32 bytes, not 20"),
        (lambda: kg.from_wgpu(mapped, kg.f32, 1, offset=2), "splits an element"),
        (lambda: kg.from_wgpu(b"", kg.f32, 1), "not a bytes"),
    ):
        with pytest.raises(kg.Error, match=text):
            attempt()
    assert unreadable.copy().tolist() == [0, 1, 2, 3]


def test_a_destroyed_device_raises(theirs):
    import wgpu

    doomed = wgpu.gpu.request_adapter_sync().request_device_sync()
    x = kg.asarray(np.ones(2, "f4"), device=doomed)
    doomed.destroy()
    with pytest.raises(kg.DeviceError, match="the application destroyed it"):
        double(x)


def test_an_importable_kernel_pickles_by_name():
    assert pickle.loads(pickle.dumps(double)) is double is copy.deepcopy(double)


def test_a_kernel_from_a_script_runs_in_a_process_that_lacks_its_file(tmp_path):
    open_device("wgpu")
    (tmp_path / "script.py").write_text("""if True:
        import pathlib, pickle
        import kgen as kg

        @kg.kernel
        def square(v):
            return v * v

        def make(offset, dtype):
            @kg.kernel
            def shifted(x, *, depth=2):
                (i,) = kg.axes(1)
                x = shifted(x, depth=depth - 1) if depth > 1 else x
                return (square(x[i]) + offset).astype(dtype).order(i)
            return shifted

        pathlib.Path("kernel").write_bytes(pickle.dumps(make(1, kg.i32)))
        pathlib.Path(__file__).unlink()
    """)
    python("script.py", cwd=tmp_path)
    use = "import pickle; a, b = (pickle.load(open('kernel', 'rb')) for _ in 'ab'); print(a([1, 2]), a is b)"
    assert python("-c", use, cwd=tmp_path) == "[ 5 26] True\n"


def test_the_dask_example_covers_more_than_a_worker_s_memory():
    open_device("wgpu")
    sizes, devices, error = python(ROOT / "examples" / "cluster" / "blocks.py", "270000", timeout=300).splitlines()
    assert sizes == "1054 MiB in 66 blocks, on workers of 1024 MiB each"
    assert devices.count("llvmpipe") in (0, 2) and "cpu" not in devices and float(error.split()[-1]) < 1e-4


def test_compilations_are_logged(caplog):
    fresh = kg.kernel(double.__kgen_function__)
    with open_device("wgpu"), caplog.at_level(logging.INFO, "kgen"):
        for _ in range(2):
            fresh(np.ones(3, "f4"))
    (message,) = [record.getMessage() for record in caplog.records if record.name == "kgen.runtime"]
    assert message.startswith("compiled double(f32[3]) for wgpu:")


def test_a_user_s_kernel_passes_mypy_and_a_mistake_does_not(tmp_path):
    (tmp_path / "user.py").write_text("""
import numpy as np
import kgen as kg

def gelu(v: kg.Value) -> kg.Value:
    return 0.5 * v * (1 + kg.erf(v * 0.5**0.5))

@kg.kernel(signature="f32[M, K], f32[K, N], f32")
def layer(a: kg.Tensor, b: kg.Tensor, scale: float, *, causal: bool = False) -> kg.Tensor:
    m, n, k = kg.axes(3)
    out = kg.zeros((a.shape[0], b.shape[1]), kg.f16)
    value = gelu(kg.sum(a[m, k] * b.get(k - 1, n, fill=0), over=k)) * scale
    out[m, n] += kg.where((n <= m) | (not causal), value, -kg.inf).astype(out.dtype)
    return out

x = kg.asarray(np.ones((2, 2), np.float32))
layer(x, x, 1.0)
print(kg.load_program(kg.compile(layer).save("out")[-1]).name.upper())

def mistakes(a: kg.Tensor) -> None:
    kg.sum(a[0])  # type: ignore[call-arg]
    kg.exp(a)  # type: ignore[arg-type]
""")
    # As for an installed package, kgen's own files are read and not judged. Linting has filled the cache.
    python("-m", "mypy", "--follow-imports=silent", tmp_path / "user.py", cwd=ROOT)


def floats(*values, **keywords):
    return kg.asarray(np.array(values, np.float32), **keywords)


def rounded(x):
    (i,) = kg.axes(1)
    return kg.round(x[i]).order(i)


def straight_through(gradient, result, x):
    return gradient


@pytest.mark.usefixtures("on_the_oracle")
@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
@pytest.mark.parametrize("is_local", [False, True])
def test_a_copied_kernel_keeps_its_backward_rule(duplicate, is_local):
    def local(x):
        return rounded(x)

    def rule(gradient, result, x):
        (i,) = kg.axes(1)
        return gradient[i].order(i)

    kernel = kg.kernel(local if is_local else rounded)
    kernel.backward(kg.kernel(rule) if is_local else straight_through)
    x = floats(0.2, 1.7, requires_grad=True)
    duplicate(kernel)(x).backward(floats(3, 4))
    assert x.grad.tolist() == [3, 4]


@pytest.mark.usefixtures("on_the_oracle")
def test_a_pickled_frozen_parameter_stays_a_parameter():
    layer = nn.Linear(2, 1)
    layer.weight.requires_grad = False
    clone = pickle.loads(pickle.dumps(layer))
    assert {name: p.requires_grad for name, p in clone.named_parameters()} == {"weight": False, "bias": True}
    assert clone.weight.tolist() == layer.weight.tolist()


@kg.capture
def captured_by_name(x):
    return x * 2


@pytest.mark.usefixtures("on_the_oracle")
def test_a_captured_function_pickles_and_a_copy_follows_its_own_module():
    assert pickle.loads(pickle.dumps(captured_by_name)) is captured_by_name
    layer = nn.Linear(1, 1, bias=False)
    layer.fast = kg.capture(layer.forward)
    before = layer.fast(floats(1)).item()
    for clone in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        clone.load_state_dict({"weight": np.float32([[5]])})
        assert (clone.fast(floats(1)).item(), layer.fast(floats(1)).item()) == (5, before)
