"""Host code: chooses launch configurations, schedules each pass, and compiles and launches the kernels.

`device`, `spec`, `buffers` and `heuristics` can be imported without Triton. The entry point is `passes`.
"""
