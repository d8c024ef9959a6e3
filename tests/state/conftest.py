import pytest

import rig


@pytest.fixture
def assert_exact(tmp_path, caplog):
    """Check resumes, and rollbacks to before and after iteration 4, with no warning."""

    def check(build):
        rig.assert_exact(tmp_path, build)
        expected = rig.weights(rig.launch(build(tmp_path / "plain")))
        for to in (2, 7):
            out = tmp_path / f"back{to}"
            rig.send(out, f"snapshot at iteration {to}")
            rig.send(out, f"rollback to iteration {to} at iteration 11")
            assert rig.weights(rig.launch(build(out))) == expected
            assert rig.responses(out)[-1]["status"] == "SUCCESS"
        assert rig.warnings(caplog) == []

    return check
