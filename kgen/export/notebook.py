"""Shows a program as HTML, for notebooks."""

import html
import re
from collections.abc import Mapping

from kgen.codegen.manifest import Json

_TOKENS = re.compile(
    r"(?P<comment>//.*)"
    r"|(?P<attribute>[@#]\w+)"
    r"|\b(?P<keyword>fn|let|var|const|struct|if|else|for|loop|while|break|return|enable|layout|uniform|buffer|shared)\b"
    r"|\b(?P<type>[fiu](?:16|32|64)|bool|void|u?int|float|[iu]?vec[234]|array|atomic)\b"
    r"|\b(?P<number>\d[\w.]*)"
)
# Mid tones, which can be read on light and dark themes alike.
_COLOURS = {"comment": "#7d8590", "attribute": "#c2661b", "keyword": "#a455d6", "type": "#2a86d1", "number": "#2c9448"}


def program_html(manifest: Mapping[str, Json], shaders: Mapping[str, str | bytes]) -> str:
    """Gives a program's signature, and each of its shaders in a section that folds."""
    heading = f"<b>{html.escape(manifest['name'])}</b>(<code>{html.escape(manifest['signature'])}</code>)"
    parts = [f"<p>{heading}: {html.escape(manifest['target'])} for {html.escape(manifest['profile'])}</p>"]
    if manifest["doc"]:
        parts.append(f'<p style="white-space: pre-wrap">{html.escape(manifest["doc"])}</p>')
    for number, dispatch in enumerate(manifest["dispatches"]):
        code = shaders[dispatch["file"]]
        source = _highlighted(code) if isinstance(code, str) else f"{len(code)} bytes of SPIR-V"
        summary = f"<code>{html.escape(dispatch['file'])}</code>: {html.escape(dispatch['schedule'])}"
        parts.append(
            f"<details{' open' if number == 0 else ''}><summary>{summary}</summary>"
            f'<pre style="max-height: 30em; overflow: auto">{source}</pre></details>'
        )
    return f"<div>{''.join(parts)}</div>"


def _highlighted(code: str) -> str:
    parts, end = list[str](), 0
    for token in _TOKENS.finditer(code):
        colour = _COLOURS[token.lastgroup or ""]
        parts += html.escape(code[end : token.start()]), f'<span style="color: {colour}">{html.escape(token[0])}</span>'
        end = token.end()
    return "".join(parts) + html.escape(code[end:])
