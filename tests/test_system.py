import pytest

from noria import system
from noria.streaming.arena import Arena


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_limit_on_a_parent_cgroup_counts_and_file_cache_is_free(tmp_path):
    stat = "anon 5\ninactive_file 100\nactive_file 50\n"
    write_files(tmp_path, {
        "proc/self/cgroup": "0::/a/b\n",
        "sys/fs/cgroup/a/b/memory.max": "max\n", "sys/fs/cgroup/a/b/memory.current": "200\n",
        "sys/fs/cgroup/a/b/memory.stat": stat,
        "sys/fs/cgroup/a/memory.max": "1000\n", "sys/fs/cgroup/a/memory.current": "400\n",
        "sys/fs/cgroup/a/memory.stat": stat,
    })  # fmt: skip
    assert system.cgroup_headroom(tmp_path) == [750]


def test_a_version_1_container_sees_its_own_group_at_the_root(tmp_path):
    write_files(tmp_path, {
        "proc/self/cgroup": "5:cpu:/docker/x\n4:memory:/docker/x\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "900",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "300",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 20\ntotal_active_file 0\n",
    })  # fmt: skip
    assert system.cgroup_headroom(tmp_path) == [620]
    assert system.cgroup_headroom(tmp_path / "nothing") == []


@pytest.mark.parametrize("huge", [False, True])
def test_an_arena_takes_memory_when_written_and_gives_its_end_back(huge):
    mib, before = 2**20, system.process_memory()
    arena = Arena(64 * mib, huge)
    assert system.process_memory() - before < 4 * mib
    arena.view[::4096] = b"x" * (64 * 256)
    assert system.process_memory() - before > 60 * mib
    arena.release_from(16 * mib + 1)
    assert system.process_memory() - before < 22 * mib
    assert arena.view[16 * mib] == ord("x")
    arena.close()
