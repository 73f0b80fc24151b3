"""The cache of compiled graphs on a converted module, and its pickle format.

A pickle stores only input signatures, as built-in types, and loading recompiles them: the source of the
class may have changed in between. The format is `{method_name: [(structure, inner_shapes, dim), ...]}`.
"""

from typing import Any

from torch import nn

from ..capture.signature import InputSignature
from ..capture.tracer import MethodReference
from .compiler import CacheEntry, compile_train_and_eval

CACHE_ATTRIBUTE = "_cin_conversions"  # `freeze` reads it, and pickles store it
_VERSION_1_MARKER_ATTRIBUTE = "_cin_code"  # only in pickles from release 0.1.0

EntriesByMethod = dict[str, list[CacheEntry]]


class GraphCache:
    """The cache entries of each patched method. Copies share the lists, so replace a list to update it."""

    def __init__(self, entries_by_method: EntriesByMethod) -> None:
        self.entries_by_method = entries_by_method

    def __deepcopy__(self, memo: object) -> "GraphCache":
        return GraphCache(dict(self.entries_by_method))

    def __reduce__(self) -> tuple[Any, ...]:
        serialized = {}
        for method_name, entries in self.entries_by_method.items():
            signatures = [_serialize_signature(entry.signature) for entry in entries if entry.graph]
            serialized[method_name] = list(dict.fromkeys(signatures))
        return dict, (serialized,)


def get_cache_entries(module: nn.Module) -> EntriesByMethod:
    """Return the cache entries of `module`, which are empty unless it is converted."""
    cache = vars(module).get(CACHE_ATTRIBUTE)
    return {} if cache is None else cache.entries_by_method


def restore_cache(module: nn.Module, original_class: type) -> None:
    """Recompile the stored signatures of a `module` that was just unpickled. A deep copy needs nothing."""
    if not isinstance(vars(module).get(CACHE_ATTRIBUTE), dict):
        return
    serialized = vars(module).pop(CACHE_ATTRIBUTE)
    if vars(module).pop(_VERSION_1_MARKER_ATTRIBUTE, None) is not None:
        signatures_by_method = _deserialize_version_1(serialized)
    else:
        signatures_by_method = {
            method_name: [_deserialize_signature(record) for record in records]
            for method_name, records in serialized.items()
        }
    entries_by_method = {}
    for method_name, signatures in signatures_by_method.items():
        method = MethodReference(original_class, method_name)
        entries_by_method[method_name] = [
            entry
            for signature in signatures
            for entry in compile_train_and_eval(module, method, signature)
            if entry.graph
        ]
    vars(module)[CACHE_ATTRIBUTE] = GraphCache(entries_by_method)


def _serialize_signature(signature: InputSignature) -> tuple[Any, ...]:
    return signature.structure, signature.inner_shapes, signature.dim


def _deserialize_signature(record: tuple[Any, ...]) -> InputSignature:
    structure, inner_shapes, dim = record
    return InputSignature(structure=structure, inner_shapes=inner_shapes, dim=dim)


def _deserialize_version_1(serialized: dict[tuple[Any, ...], list[Any]]) -> dict[str, list[InputSignature]]:
    """Read `{(method_name, ...): [conversion.Conversion, ...]}`."""
    signatures_by_method: dict[str, list[InputSignature]] = {}
    for (method_name, *call_options), records in serialized.items():
        if call_options:  # these variants are compiled on their first call
            continue
        signatures_by_method[method_name] = [
            signature._replace(dim=dim)
            for channel_counts, dim in (record.fields[1:3] for record in records)
            for signature in InputSignature.enumerate_for_channels(channel_counts)
        ]
    return signatures_by_method
