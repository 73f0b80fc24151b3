"""Proxy modules: objects with no state, which forward attribute reads to the tracer and reject writes."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import nn

from .accessors import get_original_class
from .bytecode_monitor import PROXIED_CLASS_ATTRIBUTE, run_unmonitored
from .errors import UnsupportedError


def create_proxy(target: Any, path: str, read_attribute: Callable[[Any, str], Any]) -> Any:
    """Return a proxy for `target`, on which `proxy.name` calls `read_attribute(proxy, name)`.

    Raises `UnsupportedError`, naming `path`, if `target` may hold state outside its `__dict__`.
    """
    cls: Any = get_original_class(target)
    allocate = object.__new__ if isinstance(target, nn.Module) else cls.__new__
    if allocate not in (object.__new__, SimpleNamespace.__new__) or not hasattr(target, "__dict__"):
        raise UnsupportedError(f"reads {path}, a {cls.__name__}")
    proxy = allocate(_build_proxy_class(cls))
    object.__setattr__(proxy, "_read_attribute", read_attribute)
    return proxy


@cache
def _build_proxy_class(base: type) -> type:
    """Return a subclass of `base`, so that `super()` and `isinstance` work in the traced code."""

    def get_attribute(proxy: Any, name: str) -> Any:
        value = run_unmonitored(object.__getattribute__(proxy, "_read_attribute"), proxy, name)
        # A property getter is user code, so it must run under the monitor.
        return value.fget(proxy) if type(value) is property else value  # type: ignore[misc]

    def raise_attribute_error(proxy: Any, name: str) -> None:
        raise AttributeError(f"{base.__name__} has no attribute {name!r}")

    def set_attribute(proxy: Any, name: str, *_: Any) -> None:
        run_unmonitored(_reject_assignment, name)

    members = {
        "__getattribute__": get_attribute,
        "__getattr__": raise_attribute_error,
        "__setattr__": set_attribute,
        "__delattr__": set_attribute,
        "__del__": lambda proxy: None,
        PROXIED_CLASS_ATTRIBUTE: base,
    }
    return type(base.__name__, (base,), members)


def _reject_assignment(name: str) -> None:
    raise UnsupportedError(f"assigns to {name}")
