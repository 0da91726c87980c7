"""The three hosts of a bundle behind one call: each gives the results, and updates written arguments in place."""

import contextlib
import json
import shutil
import subprocess
import threading
from pathlib import Path
from urllib.parse import quote

import numpy as np

import kgen as kg
from examples.browser.build import server_for
from kgen.ir.pointwise import storage_type
from kgen.ir.types import DTYPES
from tests.support import judges
from tests.support.devices import open_device


class Refused(Exception):
    """A host would not run a call."""


def node_package(name):
    """Its folder. Skips the test if it is missing."""
    judges.require("node")
    script = f"console.log(require.resolve('{name}/package.json'))"
    found = subprocess.run(["node", "-e", script], capture_output=True, text=True)
    if found.returncode:
        judges.unavailable(f"npm's {name} is not installed")
    return Path(found.stdout.strip()).parent


class Browser:
    """Headless Chromium, and a server for the files under `root`."""

    def __init__(self, root, stack):
        judges.require("chromium")
        node_package("playwright-core")
        self._root, server = root, stack.enter_context(server_for(root, 0))
        self._address = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        command = ["node", Path(__file__).with_name("browser.cjs"), shutil.which("chromium")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        self._driver = stack.enter_context(subprocess.Popen(command, **pipes))
        self.do("open", self._address)

    def url(self, path):
        return self._address + quote(path.relative_to(self._root).as_posix())

    def do(self, *request):
        print(json.dumps(request), file=self._driver.stdin, flush=True)
        answer = json.loads(self._driver.stdout.readline())
        if "error" in answer:
            raise Refused(answer["error"])
        return answer.get("value")

    def with_kernel(self, path, body, argument=None, features=("subgroups",)):
        """Runs JavaScript that sees `module`, `device`, `kernel` and `argument`."""
        code = f"""async ([url, requiredFeatures, argument]) => {{
            const module = await import(url), key = url + requiredFeatures;
            const open = async () => {{
                const device = await (await navigator.gpu.requestAdapter()).requestDevice({{requiredFeatures}});
                return [device, await module.default(device)];
            }};
            const [device, kernel] = (window.loaded ??= {{}})[key] ??= await open();
            {body}
        }}"""
        return self.do("evaluate", code, [self.url(path.with_suffix(".js")), features, argument])


@contextlib.contextmanager
def open_browser(root):
    with contextlib.ExitStack() as stack:
        yield Browser(root, stack)


_RUN = """
    const args = Object.fromEntries(argument.map(([name, value]) => [name, value.shape
        ? {data: new window[value.type](Uint8Array.from(value.bytes).buffer), shape: value.shape} : value]));
    const plain = ({data, shape}) => ({bytes: [...new Uint8Array(data.buffer)], shape});
    const logged = [];
    console.log = (text) => logged.push(text);
    const results = await kernel.run(args);
    return [results.map(plain), Object.values(args).map((arg) => (arg.data ? plain(arg) : null)), logged];
"""


def run_in_browser(browser, path, *args):
    def sent(arg):
        if not isinstance(arg, np.ndarray):
            return np.asarray(arg).item()
        kind = "uint16" if arg.dtype == np.float16 else "uint8" if arg.dtype == bool else arg.dtype.name
        return {"type": f"{kind.capitalize()}Array", "bytes": list(arg.tobytes()), "shape": arg.shape}

    manifest = json.loads(path.read_bytes())
    named = [(argument["name"], sent(arg)) for argument, arg in zip(manifest["arguments"], args, strict=True)]
    results, after, logged = browser.with_kernel(path, _RUN, named)
    for text in logged:
        print(text)
    for arg, tensor in zip(args, after, strict=True):
        if tensor:
            arg[...] = np.frombuffer(bytes(tensor["bytes"]), arg.dtype).reshape(arg.shape)
    types = {tensor["name"]: tensor["dtype"] for tensor in manifest["arguments"] + manifest["tensors"]}
    pairs = zip(manifest["results"], results, strict=True)
    return [_array(bytes(result["bytes"]), types[name], result["shape"]) for name, result in pairs]


def run_in_rust(path, *args):
    judges.require("kgen-host")
    folder, words = path.parent / "data", []
    folder.mkdir(exist_ok=True)
    for number, arg in enumerate(args):
        if isinstance(arg, np.ndarray):
            arg.tofile(folder / f"input{number}.bin")
            words.append(f"{folder}/input{number}.bin:{'x'.join(map(str, arg.shape))}")
        else:
            words.append(str(arg).lower())
    done = subprocess.run(["kgen-host", path, folder, *words], capture_output=True, encoding="utf-8")
    assert done.returncode in (0, 1), done.stderr
    if done.returncode:
        raise Refused(done.stderr)
    print(done.stderr.partition("\n")[2], end="")  # Its first line names the device.
    results = []
    for file, dtype, shape in (line.split(" ", 2) for line in done.stdout.splitlines()):
        array = _array((folder / file).read_bytes(), dtype, json.loads(shape))
        if file.startswith("result"):
            results.append(array)
        else:
            args[int(Path(file).stem.removeprefix("argument"))][...] = array
    return results


def run_in_python(path, *args):
    with open_device("wgpu" if json.loads(path.read_bytes())["target"] == "wgsl" else "vulkan"):
        try:
            return as_list(kg.load_program(path)(*args))
        except kg.Error as error:
            raise Refused(str(error)) from None


def as_list(returned):
    return [] if returned is None else list(returned) if isinstance(returned, tuple) else [returned]


def _array(data, dtype, shape):
    return np.frombuffer(data, storage_type(DTYPES[dtype])).reshape(shape)
