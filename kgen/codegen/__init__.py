"""Private. The printers from the thread IR to shader languages, and from plans to manifests.

They decide nothing about what a shader computes or how its threads share the work. `docs/compiler.md` describes them.
"""
