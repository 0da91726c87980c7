"""Exports two kernels for the page beside this file, then serves it. The page itself needs no Python.

python examples/browser/build.py [PORT]
"""

import contextlib
import functools
import shutil
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import kgen as kg

HERE = Path(__file__).parent


@kg.kernel(signature="u8[H, W, 4], f32")
def sharpen(picture, amount, *, radius=4):
    """An unsharp mask on RGBA pixels. An `amount` of -1 is a Gaussian blur."""
    height, width, _ = picture.shape
    y, x, c, t = kg.arange(height), kg.arange(width), kg.arange(4), kg.arange(2 * radius + 1)
    bell = kg.exp(-2 * ((t - radius) / radius) ** 2)
    weight = bell / kg.sum(bell, over=t)
    wide = kg.sum(weight * picture[y, kg.clip(x + t - radius, 0, width - 1), c], over=t).order(y, x, c)
    blurred = kg.sum(weight * wide[kg.clip(y + t - radius, 0, height - 1), x, c], over=t)
    return kg.round(picture[y, x, c] + amount * (picture[y, x, c] - blurred)).astype(kg.u8).order(y, x, c)


def build(site: Path) -> None:
    """Writes the two kernels' bundles and the page into the folder `site`."""
    kg.compile(sharpen).save(site, host="js")
    signature = "f32[1, 1, L, 8], f32[1, 1, L, 8], f32[1, 1, L, 4]"
    attention = kg.compile(kg.ops.attention, signature, constants={"scale": 1.0}, typical={"L": 1024})
    attention.save(site, host="js")
    for name in "index.html", "page.js":
        shutil.copy(HERE / name, site)


def server_for(site: Path, port: int) -> ThreadingHTTPServer:
    return ThreadingHTTPServer(("127.0.0.1", port), functools.partial(SimpleHTTPRequestHandler, directory=site))


def serve(site: Path) -> None:
    """Serves a folder until Ctrl-C, on the port that the command line gives."""
    with server_for(site, int(sys.argv[1]) if sys.argv[1:] else 8000) as server:
        print(f"Open http://127.0.0.1:{server.server_port}/ in a browser with WebGPU. Ctrl-C stops the server.")
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    build(HERE / "build")
    serve(HERE / "build")
