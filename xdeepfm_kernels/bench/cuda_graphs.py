"""Captures steps in CUDA graphs, whose replay time excludes the host's overhead."""

from collections.abc import Callable, Mapping

import torch

from ..errors import is_out_of_memory

Step = Callable[[], object]


def capture_steps(steps: Mapping[str, Step]) -> dict[str, Step]:
    """Return a replay function for each step that fits in memory.

    The graphs share one memory pool, so they must be replayed one at a time, and their results are not kept.
    """
    pool, stream, replays = torch.cuda.graph_pool_handle(), torch.cuda.Stream(), {}
    for name, step in steps.items():
        graph = torch.cuda.CUDAGraph()
        try:
            # The first call on a stream allocates library workspaces, which capture does not allow.
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                step()
            with torch.cuda.graph(graph, pool, stream):
                step()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            replays[name] = graph.replay
    return dict(replays)
