import subprocess
import sys
import sysconfig
import venv

import pytest

from dev import ROOT
from dev.samples import ask


def run(*command):
    return subprocess.run(command, cwd="/", check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installation_outside_the_checkout_does_the_main_job(site, start_triton, tmp_path, origin):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    # Borrows the dependencies. A folder that a .pth file names has its own .pth files, and so the checkout, ignored.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+file://{ROOT}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
        requirement = next(tmp_path.glob("*.whl"))
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        requirement,
    )
    assert run(python, "-c", "import triton_operator; print(triton_operator.__file__)").startswith(str(home))

    triton = start_triton(site.repository)
    site.start(f"--triton-url={triton.url}", command=[home / "bin" / "triton-operator"])
    site.apply("m", site.scaler(2))
    site.ready("m")
    assert ask(triton, "m") == 2
