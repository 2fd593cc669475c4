"""CPU quotas, on copies of the files that each kind of host shows."""

import os

import pytest

from seqserve.runtime.session import available_cpus, cpu_quota

DISK = "21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"
V2 = "30 21 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
UNIFIED = "31 21 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"


def v1_mount(top, controllers="cpu,cpuacct"):
    return f"35 21 0:31 {top} /sys/fs/cgroup/{controllers} ro - cgroup cgroup rw,{controllers}"


def v1_files(group, quota):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50_000}


HOSTS = {
    "v2 container": ("0::/", [V2], {"cpu.max": "150000 100000"}, 1.5),
    "v2 with no quota": ("0::/a", [V2], {"a/cpu.max": "max 100000"}, None),
    "v2 service": ("0::/a.slice/b", [V2], {"a.slice/b/cpu.max": "300000 100000"}, 3),
    "v2 with a tighter parent": (
        "0::/pods/pod:1/app",
        [V2],
        {
            "pods/cpu.max": "max 100000",
            "pods/pod:1/cpu.max": "200000 100000",
            "pods/pod:1/app/cpu.max": "400000 100000",
            "pods/other/cpu.max": "10000 100000",
        },
        2,
    ),
    "v1 container": (
        "4:cpu,cpuacct:/docker/f0",
        [v1_mount("/docker/f0")],
        v1_files("", 25_000),
        0.5,
    ),
    "v1 with no quota": ("4:cpu,cpuacct:/", [v1_mount("/")], v1_files("", -1), None),
    "v1 beside v2, with a tighter parent": (
        "4:cpu,cpuacct:/a/b\n3:cpuset:/elsewhere\n0::/c",
        [UNIFIED, v1_mount("/", "cpuset"), v1_mount("/")],
        v1_files("a", 100_000) | v1_files("a/b", -1) | v1_files("elsewhere", 1000),
        2,
    ),
}


def lay_out(root, groups, mounts, files):
    written = {"proc/self/cgroup": groups, "proc/self/mountinfo": "\n".join([DISK, *mounts])}
    written |= {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in written.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize("host", HOSTS)
def test_the_tightest_quota_above_the_process_counts(host, tmp_path):
    *files, cores = HOSTS[host]
    lay_out(tmp_path, *files)
    assert cpu_quota(tmp_path) == cores


@pytest.mark.parametrize("host", ["v1 container", "v2 container"])
def test_a_quota_gives_whole_cores_and_at_least_one(host, tmp_path):
    lay_out(tmp_path, *HOSTS[host][:3])
    assert available_cpus(tmp_path) == 1


def test_a_system_with_no_groups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None
    assert 1 <= available_cpus() <= available_cpus(tmp_path) <= os.cpu_count()
