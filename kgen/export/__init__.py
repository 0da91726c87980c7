"""Private. Bundles: making them for other languages, and running them from their files."""

EXTENSIONS = {"wgsl": "wgsl", "glsl": "comp", "spirv": "spv", "msl": "metal", "hlsl": "hlsl"}
HOSTS = ("js",)
