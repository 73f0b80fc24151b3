"""Traces one call of a method on a proxy module, so that the real module is never modified.

Each attribute read on the proxy adds a guard. A submodule is wrapped in another proxy, and a weight is
replaced with a meta tensor of the same shape.
"""

import inspect
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn.utils.parametrize import is_parametrized

from ... import internals
from ...ops.hooks import is_unpatched
from .accessors import (
    MISSING,
    Accessor,
    WeightSource,
    get_original_class,
    is_instance_attribute,
    read_dict_item,
    read_keys_or_length,
    read_method,
    read_original_method,
    read_sequence_item,
    select_accessor,
)
from .bytecode_monitor import BytecodeMonitor, run_unmonitored
from .errors import InputMismatchError, UnsupportedError
from .graph import TRACE_BATCH, TRACE_DIM
from .guards import CONTAINER_TYPES, GuardBuilder, is_constant
from .op_kinds import OpKind
from .proxy import create_proxy
from .recorder import OUTPUT_NAME, Recorder
from .signature import InputSignature


class MethodReference(NamedTuple):
    """A method, by name, so that each trace sees its current definition."""

    original_class: type
    name: str


@dataclass
class ModuleCall:
    """An inlined call of a submodule. Its nodes have the positions `range(start, end)`."""

    object_index: int
    start: int
    input: Node | None  # set if the call took exactly one tensor
    output: Node | None = None  # set if it also returned one tensor
    end: int = 0
    children: list["ModuleCall"] = field(default_factory=list)


class Tracer:
    """Holds the graph and guards of one trace of a method of `module`.

    `training`, unless it is None, overrides the flag of every module. A submodule whose `id` is in
    `opaque_module_ids` is recorded as one call, which is assumed to preserve the shape of its input.
    """

    def __init__(self, module: nn.Module, training: bool | None, opaque_module_ids: set[int]) -> None:
        self.guards = GuardBuilder()
        self.monitor = BytecodeMonitor(self.guards)
        self.recorder = Recorder(self.monitor)
        self.objects: list[Any] = [module]  # see `GuardBuilder`
        self.paths = [""]  # the qualified name of each of `objects`
        self.weights: dict[Node, WeightSource] = {}
        self.root_call = self._current_call = ModuleCall(0, 0, None)
        self._training, self._opaque_module_ids = training, opaque_module_ids
        self._wrapped_values: dict[tuple[int, Any], Any] = {}  # keyed by owner index and key
        self._wrapped_objects: dict[int, tuple[int, Any]] = {}  # maps `id` to object index and wrapper

    def trace(self, method: MethodReference, signature: InputSignature) -> None:
        """Call `method` on meta tensors of `signature`. Raises `UnsupportedError` if the trace aborts."""
        dim = signature.dim or TRACE_DIM
        tensors = [torch.empty(TRACE_BATCH, *shape, dim, device="meta") for shape in signature.inner_shapes]
        for index, tensor in enumerate(tensors):
            self.recorder.add_leaf("inputs", index, tensor)
        args, kwargs = signature.unflatten_arguments(tensors)
        self.monitor.snapshot_containers("its argument", (*args, *kwargs.values()))
        try:
            proxy = self._create_proxy(0)
            self._wrapped_objects[id(self.objects[0])] = 0, proxy
            function = self.guards.guard_global_state(method.original_class, method.name)
            self.monitor.track_value(method.name, function)
            with self.recorder:
                output = self.monitor.run_monitored(function, proxy, *args, **kwargs)
        except Exception as error:
            raise InputMismatchError(
                f"raised {type(error).__name__} when traced with placeholder inputs: {error}"
            ) from error
        self.recorder.add_output(output)

    def _create_proxy(self, index: int) -> Any:
        return create_proxy(self.objects[index], self.paths[index], partial(self._read_attribute, index))

    def _read_attribute(self, index: int, proxy: Any, name: str) -> Any:
        """Return `proxy.name`, where `proxy` represents `objects[index]`. A property is not evaluated."""
        owner = self.objects[index]
        cls = get_original_class(owner)
        if name == "__class__":
            return cls
        if isinstance(owner, nn.Module):
            overrides = internals.get_call_overrides(partial(self._call_submodule, proxy, index))
            if name in overrides:
                return overrides[name]
            if name == "training" and self._training is not None:
                self.guards.add_value_guard(index, getattr, name, self._training)
                return self._training
        member = inspect.getattr_static(cls, name, None)
        if name not in vars(owner) and hasattr(type(member), "__get__"):
            return self._bind_descriptor(proxy, index, name, member)
        value = self._get_wrapped_value(index, select_accessor(owner, name), name)
        if value is MISSING:
            raise AttributeError(name)
        return value

    def _bind_descriptor(self, proxy: Any, index: int, name: str, descriptor: Any) -> Any:
        owner = self.objects[index]
        accessor = read_method if is_unpatched(descriptor) else read_original_method
        member = accessor(owner, name, MISSING)
        if isinstance(descriptor, classmethod):
            self.monitor.track_value(name, (get_original_class(owner), descriptor.__func__))
            self.guards.add_value_guard(index, is_instance_attribute, name, False)
            return descriptor.__get__(None, get_original_class(owner))
        function = member.fget if isinstance(member, property) else member
        if not isinstance(function, FunctionType):
            raise UnsupportedError(f"reads {self._format_path(index, name)}, a {type(descriptor).__name__}")
        self.guards.add_value_guard(index, accessor, name, member)
        self.monitor.track_value(name, function)
        return member if isinstance(descriptor, property | staticmethod) else function.__get__(proxy)

    def _get_wrapped_value(self, owner_index: int, accessor: Accessor, key: Any) -> Any:
        """Return what the traced code receives for an attribute or item of `objects[owner_index]`."""
        if (owner_index, key) not in self._wrapped_values:
            with internals.without_torch_function():
                self._wrapped_values[owner_index, key] = self._wrap_value(owner_index, accessor, key)
        return self._wrapped_values[owner_index, key]

    def _wrap_value(self, owner_index: int, accessor: Accessor, key: Any) -> Any:
        owner, path = self.objects[owner_index], self._format_path(owner_index, key)
        is_computed = isinstance(owner, nn.Module) and is_parametrized(owner, key)
        value = compute_parametrized_weight(owner, key) if is_computed else accessor(owner, key, MISSING)
        if isinstance(value, Tensor):
            return self._wrap_weight(value, WeightSource(owner_index, accessor, key, tuple(value.shape)))
        if is_constant(value):
            self.guards.add_value_guard(owner_index, accessor, key, value)
            self.monitor.track_value(path, value)
            return value
        alias_index, wrapper = self._wrapped_objects.get(id(value), (None, None))
        self.guards.add_object_guard(owner_index, accessor, key, value, alias_index)
        self.objects.append(value)
        self.paths.append(path)
        if alias_index is None:
            index = len(self.objects) - 1
            is_container = type(value) in CONTAINER_TYPES
            wrapper = self._wrap_container(index) if is_container else self._create_proxy(index)
            self._wrapped_objects[id(value)] = index, wrapper
        return wrapper

    def _wrap_weight(self, weight: Tensor, source: WeightSource) -> Tensor:
        dtype = torch.float32 if weight.is_floating_point() else weight.dtype
        tensor = torch.empty(weight.shape, dtype=dtype, device="meta")
        if isinstance(weight, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        node = self.recorder.add_leaf("weights", len(self.weights), tensor)
        self.weights[node] = source
        return tensor

    def _wrap_container(self, index: int) -> Any:
        container = self.objects[index]
        self.guards.add_value_guard(index, read_keys_or_length, None, read_keys_or_length(container))
        if isinstance(container, dict):
            items: Any = [(key, self._get_wrapped_value(index, read_dict_item, key)) for key in container]
        else:
            items = [self._get_wrapped_value(index, read_sequence_item, key) for key in range(len(container))]
        wrapper = type(container)(items)
        self.monitor.snapshot_containers(self.paths[index], wrapper)
        return wrapper

    def _format_path(self, owner_index: int, key: Any) -> str:
        return f"{self.paths[owner_index]}.{key}".removeprefix(".").replace("._modules", "")

    def _call_submodule(self, proxy: nn.Module, index: int, /, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        x = arguments[0] if len(arguments) == 1 and issubclass(type(arguments[0]), Tensor) else None
        if args and x is not None and id(self.objects[index]) in self._opaque_module_ids:
            return run_unmonitored(self._record_opaque_call, index, x)
        parent_call = self._current_call
        self._current_call = call = run_unmonitored(self._begin_call, index, x)
        try:
            output = proxy.forward(*args, **kwargs)
        except UnsupportedError as error:
            if error.submodule_id is None and args and x is not None:
                error.submodule_id = id(self.objects[index])
            raise
        finally:
            self._current_call, call.end = parent_call, self.recorder.next_position
        if args and x is not None and issubclass(type(output), Tensor):
            call.output = run_unmonitored(self.recorder.get_node, OUTPUT_NAME, output)
        return output

    def _begin_call(self, index: int, x: Tensor | None) -> ModuleCall:
        input_node = None if x is None else self.recorder.get_node(self.paths[index], x)
        call = ModuleCall(index, self.recorder.next_position, input_node)
        self._current_call.children.append(call)
        return call

    def _record_opaque_call(self, index: int, x: Tensor) -> Tensor:
        recorder, path = self.recorder, self.paths[index]
        with internals.without_torch_function():
            args = recorder.add_object_node(index), recorder.get_node(path, x)
            node = recorder.add_node(
                path, OpKind.OPAQUE, _clone_input, "call_function", call_shape_preserving_module, *args
            )
            torch.autograd.graph.increment_version(x)  # the submodule may modify `x` in place
            recorder.record_mutations()
            output = x.clone()
            recorder.bind_result(node, output)
        return output


def call_shape_preserving_module(module: nn.Module, x: Tensor) -> Tensor:
    """Call an opaque submodule at run time. Raises `ValueError` unless the output has the shape of `x`."""
    output = module(x)
    if isinstance(x, Tensor) and not torch.jit.is_tracing() and output.shape != x.shape:
        raise ValueError(
            f"{type(module).__name__} returned shape {list(output.shape)}; "
            f"expected its input shape {list(x.shape)}"
        )
    return output


def compute_parametrized_weight(module: Any, name: str) -> Tensor:
    """Evaluate a copy of the parametrization, since `getattr(module, name)` may update spectral norm."""
    with torch.no_grad():
        return deepcopy(module.parametrizations[name]).eval()()


def _clone_input(module: None, x: Tensor) -> Tensor:
    return x.clone()
