"""NVIDIA cards as XLA's compiler sees them. The figures are those of NVIDIA's data sheets."""

from typing import NamedTuple


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    cores: int  # for float32, in each multiprocessor
    threads: int  # in each multiprocessor
    shared_kib: int  # the most shared memory that a block can ask for
    cache_mib: int
    memory_gib: int
    gigabytes_a_second: int
    gigahertz: float

    def target_config(self) -> str:
        """The text form of XLA's `GpuTargetConfigProto`."""
        major, minor = self.capability
        return f"""
            platform_name: "CUDA"
            dnn_version_info {{ major: 9 minor: 10 }}
            runtime_version {{ major: 12 minor: 9 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {major} minor: {minor} }}
                core_count: {self.multiprocessors}
                fpus_per_core: {self.cores}
                threads_per_core_limit: {self.threads}
                threads_per_block_limit: 1024
                threads_per_warp: 32
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536
                shared_memory_per_block: {48 << 10}
                shared_memory_per_block_optin: {self.shared_kib << 10}
                shared_memory_per_core: {(self.shared_kib + (major >= 8)) << 10}
                block_dim_limit_x: {2**31 - 1}
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
                l2_cache_size: {self.cache_mib << 20}
                device_memory_size: {self.memory_gib << 30}
                memory_bandwidth: {self.gigabytes_a_second * 10**9}
                clock_rate_ghz: {self.gigahertz}
            }}"""


CARDS = {
    "h100": Card((9, 0), 132, 128, 2048, 227, 50, 80, 3350, 1.98),
    "a100": Card((8, 0), 108, 64, 2048, 163, 40, 80, 2039, 1.41),
    # These two have no bfloat16 arithmetic.
    "t4": Card((7, 5), 40, 64, 1024, 64, 4, 16, 320, 1.59),
    "v100": Card((7, 0), 80, 64, 2048, 96, 6, 16, 900, 1.53),
}
