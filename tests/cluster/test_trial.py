"""The search for a launch's processes, on which every check that none is left depends."""

import pytest
from cluster.trial import environment, processes

import harness


@pytest.mark.parametrize("hop", ["exec sh hop", "sh hop &"])
@pytest.mark.slow
def test_a_process_is_found_while_it_execs_or_hands_over_to_a_child(tmp_path, hop):
    (tmp_path / "hop").write_text(f": > started; [ -e stop ] && exit; {hop}\n")
    harness.Process(["sh", "hop"], tmp_path, environment(tmp_path))
    try:
        harness.wait_until((tmp_path / "started").exists)
        misses = sum(not processes(tmp_path) for _ in range(100))
    finally:
        (tmp_path / "stop").touch()
    assert misses == 0
    harness.wait_until(lambda: not processes(tmp_path), "the last one to end")


def test_another_process_in_the_same_folder_is_not_found(tmp_path):
    other = harness.Process(["sh", "-c", "echo up; while :; do :; done"], tmp_path)
    other.wait_for("up")
    assert processes(tmp_path) == []
