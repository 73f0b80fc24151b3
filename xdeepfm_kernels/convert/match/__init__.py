"""Finds CIN layers and stacks: candidates by their weight shapes, then exact matches in a traced graph.

Each module imports only those listed after it.

heuristics  proposes the methods and input shapes to trace
stacks      matches runs of layers that can be fused into one call
layers      matches single layers
evaluation  evaluates a graph on random integers, for polynomial identity testing
patterns    the records that describe a match
"""
