"""Outside opinions on generated shaders: Tint (the browsers' validator), spirv-val, glslang and naga.

`judge(shader)` asks all that are installed. The commands are found on PATH, and npm's `webgpu` package, which holds
Tint, on NODE_PATH; `source .ci/environment` sets both. With KGEN_REQUIRE_TOOLS=1, a missing one is a failure.
"""

import atexit
import ctypes
import functools
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from kgen.codegen.glsl import print_glsl
from kgen.codegen.spirv import write_spirv
from kgen.codegen.wgsl import print_wgsl
from kgen.ir.nodes import walk
from kgen.ir.types import Fragment, f32, i64

_TINT_SERVER = """
const url = require("url").pathToFileURL(require.resolve("webgpu"));
import(url).then(async (webgpu) => {
  globalThis.gpu = webgpu.create(["backend=null"]);
  const device = await (await gpu.requestAdapter()).requestDevice({requiredFeatures: ["subgroups"]});
  console.log("[]");
  for await (const line of require("readline").createInterface({input: process.stdin})) {
    device.pushErrorScope("validation");
    device.createShaderModule({code: JSON.parse(line)});
    const error = await device.popErrorScope();
    console.log(JSON.stringify(error ? [error.message] : []));
  }
  process.exit(0);
});
"""

_lock = threading.RLock()
_accepted = set()


class Rejected(AssertionError):
    """A judge refused a shader."""


def unavailable(reason):
    """Skips a test for want of a driver or tool, or fails it where all must be present."""
    if os.environ.get("KGEN_REQUIRE_TOOLS") == "1":
        pytest.fail(f"{reason}, and KGEN_REQUIRE_TOOLS is set", pytrace=False)
    pytest.skip(reason)


def require(*tools):
    for tool in tools:
        if not _is_installed(tool):
            unavailable(f"{tool} is not installed")


def judge(shader):
    """Raises Rejected unless each installed judge accepts the shader in every language that can express it."""
    binary = write_spirv(shader)
    glsl = print_glsl(shader)
    key = hashlib.sha256(binary + glsl.encode()).digest()
    if key in _accepted:
        return
    if os.environ.get("KGEN_REQUIRE_TOOLS") == "1":
        require("tint", "spirv-val", "glslang", "naga")
    nodes = list(walk(shader.body))
    types = {node.type for node in nodes} | {b.element for b in (*shader.buffers, *shader.shared)}
    types |= {uniform.dtype for uniform in shader.uniforms}
    has_wgsl = not shader.addressed and not any(isinstance(type, Fragment) for type in types)
    if _is_installed("spirv-val"):
        validate_spirv(binary)
    if _is_installed("glslang"):
        compile_glsl(glsl)
    has_float_atomics = any(b.access == "atomic" and b.element == f32 for b in shader.buffers)
    if has_wgsl and i64 not in types and not has_float_atomics and _is_installed("tint"):
        validate_with_tint(print_wgsl(shader))
    if has_wgsl and _is_installed("naga"):
        # naga lacks the rounding mode that pack_half asks for.
        validate_with_naga(print_wgsl(shader, "naga"), None if any(n.op == "pack_half" for n in nodes) else binary)
    _accepted.add(key)


def validate_spirv(binary):
    _run(["spirv-val", "--target-env", "vulkan1.3", "-"], binary)


def validate_with_naga(wgsl, binary=None):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "shader.wgsl").write_text(wgsl, encoding="utf-8")
        if binary:
            Path(folder, "shader.spv").write_bytes(binary)
        _run(["naga", "--bulk-validate", *Path(folder).iterdir()], source=wgsl)


def validate_with_tint(wgsl):
    with _lock:
        server = _tint(os.getpid())
        server.stdin.write(json.dumps(wgsl) + "\n")
        server.stdin.flush()
        reply = server.stdout.readline()
    if not reply:
        _tint.cache_clear()
    if errors := json.loads(reply or '["the process ended"]'):
        raise Rejected(f"Tint: {errors[0]}\n{wgsl}")


def compile_glsl(glsl):
    """The SPIR-V that glslang makes of it."""
    if library := _glslang_library():
        with _lock:
            return library.compile(glsl)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "shader.spv")
        _run(["glslang", "--target-env", "vulkan1.3", "--stdin", "-S", "comp", "-o", output], glsl.encode(), glsl)
        return output.read_bytes()


def _run(command, data=b"", source=""):
    done = subprocess.run(command, input=data, capture_output=True, timeout=120)
    if done.returncode:
        raise Rejected(f"{command[0]}: {(done.stderr + done.stdout).decode(errors='replace')}\n{source}")


@functools.cache
def _is_installed(tool):
    return bool(_tint(os.getpid()) if tool == "tint" else shutil.which(tool))


@functools.cache
def _tint(process):
    """One server for each process, or None. It ends when its input does."""
    if not shutil.which("node"):
        return None
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(["node", "-e", _TINT_SERVER], encoding="utf-8", start_new_session=True, **pipes)
    if not server.stdout.readline():
        server.communicate()
        return None
    atexit.register(lambda: os.getpid() == process and server.communicate())
    return server


@functools.cache
def _glslang_library():
    """The command spends 120 ms on its tables of built-ins at each start. Its library, if it has one, keeps them."""
    folder = Path(shutil.which("glslang")).resolve().parent.parent / "lib"
    try:
        return _Glslang(*(ctypes.CDLL(folder / f"libglslang{part}.so") for part in ("", "-default-resource-limits")))
    except (OSError, AttributeError):
        return None


class _GlslangInput(ctypes.Structure):
    """`glslang_input_t`."""

    _fields_ = (
        ("languages", ctypes.c_int * 6),
        ("code", ctypes.c_char_p),
        ("defaults", ctypes.c_int * 4),
        ("messages", ctypes.c_int),
        ("resource", ctypes.c_void_p),
        ("include_callbacks", ctypes.c_void_p * 4),
    )


class _Glslang:
    _GLSL, _COMPUTE, _VULKAN, _VULKAN_1_3, _SPIRV, _SPIRV_1_6 = 1, 5, 1, 0x403000, 1, 0x10600
    _NO_PROFILE, _VULKAN_RULES = 1, 0x18

    def __init__(self, library, limits):
        self._library = library
        limits.glslang_default_resource.restype = ctypes.c_void_p
        self._resource = limits.glslang_default_resource()
        library.glslang_initialize_process()

    def _call(self, name, *args, gives=ctypes.c_int):
        function = getattr(self._library, f"glslang_{name}")
        function.restype = gives
        return function(*args)

    def compile(self, glsl):
        languages = (self._GLSL, self._COMPUTE, self._VULKAN, self._VULKAN_1_3, self._SPIRV, self._SPIRV_1_6)
        source = _GlslangInput(languages, glsl.encode(), (100, self._NO_PROFILE), self._VULKAN_RULES, self._resource)
        shader = ctypes.c_void_p(self._call("shader_create", ctypes.byref(source), gives=ctypes.c_void_p))
        program = ctypes.c_void_p(self._call("program_create", gives=ctypes.c_void_p))
        try:
            if not all(
                self._call(step, shader, ctypes.byref(source)) for step in ("shader_preprocess", "shader_parse")
            ):
                self._reject("shader", shader, glsl)
            self._call("program_add_shader", program, shader)
            if not self._call("program_link", program, self._VULKAN_RULES):
                self._reject("program", program, glsl)
            self._call("program_SPIRV_generate", program, self._COMPUTE)
            words = self._call("program_SPIRV_get_size", program, gives=ctypes.c_size_t)
            return ctypes.string_at(self._call("program_SPIRV_get_ptr", program, gives=ctypes.c_void_p), 4 * words)
        finally:
            self._call("program_delete", program)
            self._call("shader_delete", shader)

    def _reject(self, kind, handle, glsl):
        log = self._call(f"{kind}_get_info_log", handle, gives=ctypes.c_char_p)
        raise Rejected(f"glslang: {log.decode(errors='replace')}\n{glsl}")
