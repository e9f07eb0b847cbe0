"""A computation on NVIDIA GPUs through the CUDA driver's API, so that nothing need be installed."""

from __future__ import annotations

import ctypes
import uuid
from array import array
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

# values[i] = values[i] * values[i] + i, in 32 bits. The driver compiles it for the GPU at hand.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry square_and_add(.param .u64 values)
{
    .reg .u32 %block, %width, %thread, %index, %value;
    .reg .u64 %address, %offset;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %width, %thread;
    ld.param.u64 %address, [values];
    cvta.to.global.u64 %address, %address;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %address, %address, %offset;
    ld.global.u32 %value, [%address];
    mad.lo.u32 %value, %value, %value, %index;
    st.global.u32 [%address], %value;
    ret;
}
"""
_THREADS_PER_BLOCK = 256
_NO_DEVICE = 100
# From cuda.h. Without _v2, the memory functions are the old ones with 32-bit sizes and addresses.
_ARGUMENTS: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetUuid": [c_void_p, c_int],
    "cuDeviceTotalMem_v2": [POINTER(c_size_t), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}


class Gpus:
    """The GPUs that this process can see. What it allocates is freed when it ends."""

    def __init__(self) -> None:
        self._devices: list[c_int] = []
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            print(f"no CUDA driver: {error}")
            return
        for name, arguments in _ARGUMENTS.items():
            getattr(self._driver, name).argtypes = arguments
        status = self._driver.cuInit(0)
        if status == _NO_DEVICE:
            return
        self._check("cuInit", status)
        count = c_int()
        self._call("cuDeviceGetCount", byref(count))
        for ordinal in range(count.value):
            self._devices.append(c_int())
            self._call("cuDeviceGet", byref(self._devices[-1]), ordinal)

    def count(self) -> int:
        return len(self._devices)

    def identities(self) -> list[str]:
        """List their UUIDs, without the prefix."""
        found = []
        for device in self._devices:
            raw = ctypes.create_string_buffer(16)
            self._call("cuDeviceGetUuid", raw, device)
            found.append(str(uuid.UUID(bytes=raw.raw)))
        return found

    def compute(self, values: list[int]) -> list[list[int]]:
        """Run the computation on each GPU."""
        return [self._compute_on(device, values) for device in self._devices]

    def take_memory(self, share: float) -> None:
        for device in self._devices:
            self._use(device)
            total = c_size_t()
            self._call("cuDeviceTotalMem_v2", byref(total), device)
            self._call("cuMemAlloc_v2", byref(c_uint64()), int(total.value * share))

    def _compute_on(self, device: c_int, values: list[int]) -> list[int]:
        self._use(device)
        module, kernel, on_device = c_void_p(), c_void_p(), c_uint64()
        self._call("cuModuleLoadData", byref(module), PTX)
        self._call("cuModuleGetFunction", byref(kernel), module, b"square_and_add")
        numbers = array("I", values)
        on_host, size = numbers.buffer_info()[0], len(numbers) * numbers.itemsize
        self._call("cuMemAlloc_v2", byref(on_device), size)
        self._call("cuMemcpyHtoD_v2", on_device, on_host, size)
        grid, block = (len(numbers) // _THREADS_PER_BLOCK, 1, 1), (_THREADS_PER_BLOCK, 1, 1)
        parameters = (c_void_p * 1)(ctypes.addressof(on_device))
        self._call("cuLaunchKernel", kernel, *grid, *block, 0, None, parameters, None)
        self._call("cuCtxSynchronize")
        self._call("cuMemcpyDtoH_v2", on_host, on_device, size)
        return numbers.tolist()

    def _use(self, device: c_int) -> None:
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, getattr(self._driver, name)(*arguments))

    def _check(self, name: str, status: int) -> None:
        if status:
            text = c_char_p()
            self._driver.cuGetErrorName(status, byref(text))
            raise RuntimeError(f"{name} failed with {status}: {(text.value or b'').decode()}")
