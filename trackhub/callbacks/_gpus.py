"""Reading NVIDIA GPUs through NVML."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

_MIB = 2**20


class Gpus:
    """The GPUs that this process may use. There are none without NVML or without a driver."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._handles: dict[int, Any] = {}
        try:
            import pynvml
        except ImportError:
            return
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._nvml = pynvml
            for index in range(pynvml.nvmlDeviceGetCount()):
                # A scheduler may deny this process some of the machine's GPUs.
                with contextlib.suppress(pynvml.NVMLError):
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    if _is_visible(index, os.fsdecode(pynvml.nvmlDeviceGetUUID(handle))):
                        self._handles[index] = handle

    def sample(self) -> dict[str, float]:
        nvml = self._nvml
        readers: dict[str, Callable[[Any], float]] = {
            "utilization_percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "memory_mib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _MIB,
            "power_watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "temperature_celsius": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        }
        values = {}
        for index, handle in self._handles.items():
            for name, read in readers.items():
                # Not every model has every sensor.
                with contextlib.suppress(nvml.NVMLError):
                    values[f"system/gpu{index}/{name}"] = read(handle)
        return values

    def close(self) -> None:
        if self._nvml:
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()


def _is_visible(index: int, uuid: str) -> bool:
    """NVML itself ignores CUDA_VISIBLE_DEVICES, which holds indices or the beginnings of UUIDs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return True
    entries = [entry.strip() for entry in visible.split(",")]
    return any(
        entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry)) for entry in entries
    )
