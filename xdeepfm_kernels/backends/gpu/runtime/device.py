"""The properties of a GPU that the launch heuristics depend on."""

from functools import cache
from typing import Any, NamedTuple

import torch


class DeviceProperties(NamedTuple):
    capability: int  # 90 for sm_90
    max_shared_bytes: int  # per CTA
    sm_count: int

    @property
    def is_hopper(self) -> bool:
        return self.capability // 10 == 9

    @property
    def has_tensor_memory(self) -> bool:
        """Whether a `dot`'s operands and accumulator bypass the registers."""
        return self.capability // 10 in (10, 11)


A100 = DeviceProperties(80, 163 << 10, 108)
RTX_4090 = DeviceProperties(89, 99 << 10, 128)
H100 = DeviceProperties(90, 227 << 10, 132)
B200 = DeviceProperties(100, 227 << 10, 148)
RTX_5090 = DeviceProperties(120, 99 << 10, 170)


@cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    """Return the properties of a CUDA `device`. The interpreter, on any other device, gets an H100's."""
    if device.type != "cuda":
        return H100
    properties: Any = torch.cuda.get_device_properties(device)
    return DeviceProperties(
        10 * properties.major + properties.minor,
        properties.shared_memory_per_block_optin,
        properties.multi_processor_count,
    )
