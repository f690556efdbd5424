"""DDP and DTensor, in two local processes. `two_ranks.py` has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo")


@pytest.mark.slow
@pytest.mark.parametrize(
    "checks",
    [
        "ddp products keys",
        pytest.param("more_products norms rows heads more_attention compiled", marks=pytest.mark.long),
    ],
)
def test_two_processes(tmp_path, checks):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    logs, processes = [tmp_path / "0.log", tmp_path / "1.log"], []
    try:
        for rank, log in enumerate(logs):
            arguments = ["tests.integrations.two_ranks", str(rank), str(tmp_path / "store"), *checks.split()]
            with log.open("w") as output:
                processes.append(
                    subprocess.Popen(
                        [sys.executable, "-m", *arguments],
                        cwd=Path(__file__).parents[2],
                        env=os.environ | loopback,
                        stdout=output,
                        stderr=output,
                    )
                )
        codes = [each.wait(timeout=900) for each in processes]
    finally:
        for each in processes:
            each.kill()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
