"""The CPU quota that Linux's control groups put on this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> float | None:
    """In cores, or None without a quota. A group is also held to those of the groups above it."""
    quotas = (group_quota(folder) for folder in cpu_groups(root))
    return min((quota for quota in quotas if quota is not None), default=None)


def cpu_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's group and its visible ancestors, in cgroup v1 and v2."""
    own: dict[str, PurePosixPath] = {}  # by the type of file system
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)

    for line in read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        top, mount_point = mount.split(" ")[3:5]  # a container mounts only its own subtree
        kind, *_, options = source.split(" ")
        if kind not in own or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        below = own[kind].relative_to(top) if own[kind].is_relative_to(top) else PurePosixPath()
        for group in (below, *below.parents):
            yield root / mount_point.lstrip("/") / group


def group_quota(folder: Path) -> float | None:
    """v2 writes "quota period" in one file, with "max" for none. v1 has two files, and -1."""
    v2 = read(folder / "cpu.max")
    v1 = f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
    match (v2 or v1).split():
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return None


def read(path: Path) -> str:
    """Empty where the system has no such file, or hides it."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
