"""The sentences that go with every figure of cycles."""

from cascader.device.description import Device
from cascader.report.wording import frequency


def describe_device(device: Device) -> str:
    buses = dict.fromkeys((device.sram_bus, device.constant_bus, device.arena_bus))
    rates = ", ".join(f"{bus.name} {bus.bytes_per_cycle:.3g}" for bus in buses)
    return (
        f"{device.name} at {frequency(device.clock_hz)}, {device.system_config},"
        f" {device.memory_mode}; bytes a cycle: {rates}."
    )


def describe_margin(device: Device) -> str:
    if margin := device.margin:
        return (
            f"Cycles are estimates, calibrated on this board. Over {margin.measurements}"
            f" measurements that were not fitted, the error is {margin.mean_error:.1%} on average"
            f" and {margin.worst_error:.1%} at worst."
        )
    timing = device.npu.timing
    return (
        f"Cycles are estimates. Against Arm's simulated {device.npu.family.upper()} the error is"
        f" {timing.median_error:.0%} (median) and {timing.worst_error:.0%} at worst, given the true"
        " memory timings. Stripes of a few rows are less certain."
    )
