"""The Triton kernels. They import nothing from `runtime`, and all but `layout` import Triton.

Triton evaluates keyword arguments before positional ones, and the order of evaluation affects the machine
code. So a pointer expression is assigned to a local before a call that computes its `mask=`.
"""
