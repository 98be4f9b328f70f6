"""Compares a sandbox's size with what the API and the guest itself say."""

from sandboxes import shell

SIZE = """nproc; awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo
df -m / | awk 'END { print $2 }'"""


def assert_size(region, sandbox, vcpus, memory_mib, disk_mib):
    detail = region.detail(sandbox.sandbox_id)
    reported = [detail[field] for field in ("cpuCount", "memoryMB", "diskSizeMB")]
    assert reported == [vcpus, memory_mib, disk_mib]
    its_vcpus, its_memory, its_disk = map(int, shell(sandbox, SIZE).split())
    assert its_vcpus == vcpus
    # The kernel and the file system each keep a part for themselves.
    assert memory_mib - 100 < its_memory <= memory_mib
    assert disk_mib * 0.9 < its_disk <= disk_mib
