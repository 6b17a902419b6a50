"""The machine's Vulkan adapters. ONNX Runtime does not say which one WebGPU runs on."""

import ctypes
import functools
from typing import NamedTuple

_INSTANCE_CREATE_INFO = 1
_INTEGRATED, _DISCRETE, _SOFTWARE = 1, 2, 4


class VulkanAdapter(NamedTuple):
    """A GPU or a software renderer, with Vulkan's number for its type."""

    name: str
    kind: int

    @property
    def software(self) -> bool:
        return self.kind == _SOFTWARE


class _InstanceCreateInfo(ctypes.Structure):
    """VkInstanceCreateInfo."""

    _fields_ = (("type", ctypes.c_uint32), ("optional_fields", ctypes.c_uint64 * 7))


class _DeviceProperties(ctypes.Structure):
    """VkPhysicalDeviceProperties."""

    _fields_ = (
        ("versions_and_ids", ctypes.c_uint32 * 4),
        ("kind", ctypes.c_uint32),
        ("name", ctypes.c_char * 256),
        ("limits_with_room_to_spare", ctypes.c_uint64 * 256),
    )


@functools.cache
def list_adapters() -> tuple[VulkanAdapter, ...]:
    """List the adapters: none without a driver. Raises OSError without libvulkan.so.1."""
    vulkan = ctypes.CDLL("libvulkan.so.1")
    instance = ctypes.c_void_p()
    request = _InstanceCreateInfo(_INSTANCE_CREATE_INFO)
    if vulkan.vkCreateInstance(ctypes.byref(request), None, ctypes.byref(instance)) != 0:
        return ()
    try:
        count = ctypes.c_uint32()
        vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        handles = (ctypes.c_void_p * count.value)()
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return ()
        found = []
        for handle in handles[: count.value]:
            properties = _DeviceProperties()
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), ctypes.byref(properties))
            found.append(VulkanAdapter(properties.name.decode(errors="replace"), properties.kind))
        return tuple(found)
    finally:
        vulkan.vkDestroyInstance(instance, None)


def choose_adapter(candidates: tuple[VulkanAdapter, ...], low_power: bool) -> VulkanAdapter:
    """The adapter that WebGPU picks: by kind of hardware, with software as the last resort."""
    order = (_INTEGRATED, _DISCRETE) if low_power else (_DISCRETE, _INTEGRATED)
    return min(
        candidates,
        key=lambda adapter: (adapter.software, (*order, adapter.kind).index(adapter.kind)),
    )
