"""Guards on the Python state that a traced function reads, and replay of what it assigns.

While a user's function is traced, `observer` picks its frames and `frames` follows their bytecode.
`attributes`, `containers`, `cells` and `calls` mirror each operation, so that `state` holds every
location that was read or written; `caches` keeps traced values out of `functools.cache`.
Afterwards `effects` rolls the writes back and turns them into assignments for each call, and
`codegen` compiles the reads into one Python function that says whether the trace still holds.
"""
