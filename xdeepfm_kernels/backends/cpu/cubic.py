"""Training a FOLDED_TAIL step whose x is x0.

With z the fields of x0 and the field of ones, its output is a cubic: f(z) = Σ M[a,c,j] · z[a] · z[c] · z[j].
If M is symmetric, the step's activation out[a] = Σ M[a,c,j] · z[c] · z[j] is one third of ∂f/∂z[a]. So the
forward pass yields the gradient of x0, and the backward pass computes only the weight gradient.
"""

import torch
from torch.nn.functional import pad

from ..interface import FOLDED_TAIL, Stack, Step


def is_cubic(stack: Stack, k: int) -> bool:
    """Return whether step `k` of `stack` is a FOLDED_TAIL whose x is x0."""
    steps = stack.steps
    return (
        steps[k].kind == FOLDED_TAIL
        and stack.x is None
        and not any(step.hidden_channels for step in steps[:k])
    )


def get_training_steps(stack: Stack) -> tuple[Step, ...]:
    """Return `stack.steps`, where a cubic step (always the last) gains a channel for the field of ones."""
    if not is_cubic(stack, len(stack.steps) - 1):
        return stack.steps
    *earlier_steps, last_step = stack.steps
    extended_step = last_step._replace(
        in_channels=last_step.in_channels + 1,
        out_channels=last_step.out_channels + last_step.pooled_channels,
    )
    return (*earlier_steps, extended_step)


def symmetrize_cubic(stack: Stack) -> Stack:
    """Return a stack with the same pooled output, in which a cubic step has a symmetric M."""
    steps = get_training_steps(stack)
    if steps is stack.steps:
        return stack
    K, n = steps[-1].pooled_channels, steps[-1].in_channels
    with torch.no_grad():
        M = pad(stack.weights[-1].float().reshape(K, n - 1, n, n), (0, 0, 0, 0, 0, 1))
        # The kernels add weight (j, c) to weight (c, j), which gives the other three permutations.
        symmetrized = (M + M.transpose(1, 2)).add_(M.permute(0, 3, 1, 2)).div_(3)
    return stack._replace(steps=steps, weights=[*stack.weights[:-1], symmetrized])
