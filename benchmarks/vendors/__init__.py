"""Asks Mesa's compilers for AMD, Intel, Qualcomm and Apple GPUs what they make of kgen's shaders, with no such GPU."""
