import os

import pytest

from farcall.system import cgroups, machine

GIB = 1 << 30


@pytest.fixture(autouse=True)
def large_machine(monkeypatch, tmp_path):
    """64 CPUs and 256 GiB, with `tmp_path` for /proc/self."""
    for name in [name for name in os.environ if name.startswith(("SLURM", "CUDA_", "HIP_", "ROCR_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GIB}.get)
    monkeypatch.setattr(cgroups, "_SELF", tmp_path)
    monkeypatch.setattr(machine, "_NVIDIA_DEVICES", str(tmp_path / "gpus"))


def totals():
    slots, found = machine.pool_size(None, {})
    assert slots == found["CPU"]
    return slots, found["memory"] / GIB


V2 = "30 20 0:26 {root} {tmp}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = """31 20 0:27 {root} {tmp}/cpu rw - cgroup cgroup rw,cpu,cpuacct
32 20 0:28 {root} {tmp}/memory rw - cgroup cgroup rw,memory
33 20 0:29 {root} {tmp}/cpuset rw - cgroup cgroup rw,cpuset"""
V1_GROUPS = "5:memory:{0}\n4:cpu,cpuacct:{0}\n3:cpuset:/other\n0::/"
V1_NO_LIMIT = 9223372036854771712


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files", "expected"),
    [
        ("", "", "/", {}, (64, 256)),
        ("0::/", V2, "/", {"v2/cpu.max": "max 100000", "v2/memory.max": "max"}, (64, 256)),
        ("0::/", V2, "/", {"v2/cpu.max": "150000 100000", "v2/memory.max": 4 * GIB}, (2, 4)),
        ("0::/", V2, "/", {"v2/cpu.max": "1000 100000", "v2/memory.high": GIB, "v2/memory.max": 2 * GIB}, (1, 1)),
        (
            "0::/job:7/step/task",
            V2,
            "/",
            {
                "v2/job:7/memory.max": 2 * GIB,
                "v2/job:7/step/memory.max": 8 * GIB,
                "v2/job:7/step/cpu.max": "300000 100000",
                "v2/job:7/step/task/memory.max": "max",
                "v2/job:8/memory.max": GIB,
            },
            (3, 2),
        ),
        (
            V1_GROUPS.format("/job/step"),
            V1,
            "/",
            {
                "cpu/job/cpu.cfs_quota_us": 200000,
                "cpu/job/cpu.cfs_period_us": 50000,
                "cpu/job/step/cpu.cfs_quota_us": -1,
                "cpu/job/step/cpu.cfs_period_us": 100000,
                "memory/job/memory.limit_in_bytes": 3 * GIB,
                "memory/job/step/memory.limit_in_bytes": V1_NO_LIMIT,
            },
            (4, 3),
        ),
        (V1_GROUPS.format("/docker/1/a"), V1, "/docker/1", {"memory/a/memory.limit_in_bytes": GIB}, (64, 1)),
        (V1_GROUPS.format("/"), V1, "/docker/1", {"memory/memory.limit_in_bytes": GIB}, (64, 1)),
    ],
)
def test_the_tightest_control_group_sets_the_totals(tmp_path, groups, mounts, root, files, expected):
    for name, text in {"cgroup": groups, "mountinfo": mounts.format(root=root, tmp=tmp_path), **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n".lstrip())
    assert totals() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("CPUS_PER_TASK=1 CPUS_ON_NODE=2 TASKS_PER_NODE=1 MEM_PER_NODE=1024", (1, 1)),
        ("CPUS_ON_NODE=4 TASKS_PER_NODE=4 MEM_PER_CPU=512", (4, 2)),
        ("CPUS_PER_TASK=2 CPUS_ON_NODE=6 TASKS_PER_NODE=3(x2),1 MEM_PER_NODE=0", (6, 256)),
        ("CPUS_PER_TASK=2 CPUS_ON_NODE=8 TASKS_PER_NODE=4 STEP_TASKS_PER_NODE=4 MEM_PER_NODE=8192", (2, 2)),
        ("CPUS_ON_NODE=8 STEP_TASKS_PER_NODE=2 MEM_PER_CPU=1024", (4, 4)),
        ("CPUS_ON_NODE=999 GPUS_ON_NODE=2 MEM_PER_GPU=2048", (64, 4)),
        ("CPUS_ON_NODE= MEM_PER_NODE=lots", (64, 256)),
    ],
)
def test_a_slurm_job_sets_the_totals(monkeypatch, variables, expected):
    for variable in variables.split():
        monkeypatch.setenv(*f"SLURM_{variable}".split("="))
    assert totals() == expected
    assert machine.pool_size(100, {"memory": 5}) == (100, {"CPU": 100, "memory": 5})


@pytest.mark.parametrize(
    ("visible", "usable"),
    [(None, 2), ("3", 1), ("3, 5,6", 2), ("", 0), ("-1", 0), ("NoDevFiles", 0), ("GPU-1f,-1,2", 1)],
)
def test_no_more_gpus_are_offered_than_are_visible(monkeypatch, caplog, visible, usable):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.pool_size(1, {"GPU": 2})[1]["GPU"] == usable
    assert ("2 GPUs were declared" in caplog.text) == (usable < 2)


def test_amd_devices_are_found(monkeypatch, tmp_path):
    for number, gpu_id in enumerate([0, 4711, 4712]):
        (tmp_path / "amd" / str(number)).mkdir(parents=True)
        (tmp_path / "amd" / str(number) / "gpu_id").write_text(f"{gpu_id}\n")
    monkeypatch.setattr(machine, "_AMD_DEVICES", tmp_path / "amd")
    assert machine.visible_gpus() == ["0", "1"]
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert machine.visible_gpus() == ["1"]


def test_a_slurm_job_without_gpus_finds_none_of_its_nodes(monkeypatch, tmp_path):
    (tmp_path / "gpus" / "0000:01:00.0").mkdir(parents=True)
    assert machine.pool_size(1, {})[1]["GPU"] == 1
    monkeypatch.setenv("SLURMD_NODENAME", "node1")
    assert "GPU" not in machine.pool_size(1, {})[1]
