"""The accuracy check that the tests, `check` and `bench` share. docs/api.md specifies its tolerance.

Against the float64 reference, the relative error of each output and gradient may be three times that of the
unfused layer at the same precision, plus four machine epsilons. The tolerance applies to the whole tensor and
to its worst sample.
"""

from .checker import AccuracyChecker, CheckedFunction, ErrorMetric, list_failures
from .metrics import (
    LayerFunction,
    Precision,
    compute_relative_error,
    compute_tolerance,
    set_conv_tf32,
    unfused_layer,
)

__all__ = [
    "AccuracyChecker",
    "CheckedFunction",
    "ErrorMetric",
    "LayerFunction",
    "Precision",
    "compute_relative_error",
    "compute_tolerance",
    "list_failures",
    "set_conv_tf32",
    "unfused_layer",
]
