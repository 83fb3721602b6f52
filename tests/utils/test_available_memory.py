import pytest

from gmv_graphdb.utils import memory
from gmv_graphdb.utils.memory import get_available_memory

MEGABYTE = 1 << 20
TERABYTE = 1 << 40  # A usage above any process's own, so that the cgroup's figure decides.


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def test_cgroup_v2_limit_of_an_ancestor_applies_and_page_cache_is_free(write_cgroups):
    write_cgroups(
        {
            "membership": "0::/job/step",
            "job/step/memory.max": "max",
            "job/memory.max": TERABYTE + 10 * MEGABYTE,
            "job/memory.current": TERABYTE + 5 * MEGABYTE,
            "job/memory.stat": f"anon 1\nactive_file {MEGABYTE}\ninactive_file {2 * MEGABYTE}",
        }
    )
    assert get_available_memory() == 8 * MEGABYTE


def test_cgroup_v1_limit_is_found_when_the_membership_has_the_hosts_path(write_cgroups):
    write_cgroups(
        {
            "membership": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
            "memory/memory.limit_in_bytes": TERABYTE + 10 * MEGABYTE,
            "memory/memory.usage_in_bytes": TERABYTE,
            "memory/memory.stat": "total_inactive_file 0",
        }
    )
    assert get_available_memory() == 10 * MEGABYTE


def test_exceeded_limit_gives_zero(write_cgroups):
    write_cgroups({"membership": "0::/", "memory.max": MEGABYTE})
    assert get_available_memory() == 0


def test_dask_worker_limit_applies_inside_a_task():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 1, "processes": False, "dashboard_address": None, "memory_limit": 0}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        assert client.submit(get_available_memory, pure=False).result() > MEGABYTE

        def measure_under_limit():
            distributed.get_worker().memory_manager.memory_limit = MEGABYTE
            return get_available_memory()

        assert client.submit(measure_under_limit).result() == 0
