import textwrap

import pytest


@pytest.fixture
def project(tmp_path):
    """Writes modules into the script's folder, and returns that. `lab__sim` stands for lab/sim.py."""

    def write(**modules):
        for name, source in modules.items():
            path = tmp_path / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        return tmp_path

    return write
