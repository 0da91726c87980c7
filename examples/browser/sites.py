"""What the pages that run a whole model share: their common files, and their tokeniser."""

import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
TOKENISER_PACKAGE = "@huggingface/tokenizers@0.2.0"


def copy_page(name: str, site: Path) -> None:
    shutil.copy(HERE / f"{name}.html", site / "index.html")
    for file in f"{name}.js", "models.js", "models.css":
        shutil.copy(HERE / file, site)


def npm_install(package: str, folder: Path) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise SystemExit(f"{package} is fetched with npm, which is not on the path. Install Node.js.")
    options = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline", "--prefix", str(folder)]
    subprocess.run([npm, "install", *options, package], check=True)


def add_tokeniser(vocabulary: Path, site: Path) -> None:
    """Puts Hugging Face's JavaScript tokeniser into a site, with a model's tokenizer.json."""
    shutil.copyfile(vocabulary, site / "tokenizer.json")
    with tempfile.TemporaryDirectory() as folder:
        npm_install(TOKENISER_PACKAGE, Path(folder))
        package = Path(folder, "node_modules", "@huggingface", "tokenizers")
        shutil.copy(package / "dist" / "tokenizers.min.mjs", site / "tokenizers.js")
