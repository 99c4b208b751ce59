import pytest

from samebits.machine import usable_memory


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {"memory.max": "4096"}, 4096),
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": "2048", "memory.max": "4096"}, 2048),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "1024"}, 1024),
        ("0::/", {"memory.max": "max"}, None),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_a_container_has_the_least_limit_of_its_groups(tmp_path, groups, limits, expected):
    installed = usable_memory(tmp_path)
    assert 1e9 < installed < 2**50
    written = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in written.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_memory(tmp_path) == (expected or installed)
