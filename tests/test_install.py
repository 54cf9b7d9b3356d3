import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shoal import Client
from tests.support.commands import served

ROOT = Path(__file__).parent.parent


def uv(*arguments):
    subprocess.run(["uv", "--quiet", *map(str, arguments)], check=True)


@pytest.mark.skipif(not shutil.which("uv"), reason="uv is not installed")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_when_installed_outside_the_checkout(tiny, tmp_path, ray_is_contained, source):
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env", package)
    for name in ("worker", "router", "cluster", "random"):  # the user's own files shadow nothing
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    shoal = tmp_path / "env" / "bin" / "shoal"
    with served(tiny(), shoal=shoal, cwd=tmp_path) as (_, url), Client(url) as client:
        assert len(client.chat("Hello", max_tokens=3, ignore_eos=True).token_ids) == 3
