"""The wheel that `make install` has built: what it holds, and that it works where PyTorch is not installed."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from dashboard_client import Client

WHEELS = Path(os.environ.get("BUCKETLINE_CACHE", "/nowhere")).glob("wheel/bucketline-*.whl")
WHEEL = next(WHEELS, None)

pytestmark = pytest.mark.skipif(WHEEL is None, reason="the wheel is found only under `make test`")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The `bin` folder of an environment that has the wheel and nothing else."""
    folder, uv = tmp_path_factory.mktemp("bare"), Path(sys.executable).with_name("uv")
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--offline", "--no-deps", "--python", folder, WHEEL], check=True)
    return folder / "bin"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_it_is_small_typed_and_licensed_and_has_one_library():
    names = zipfile.ZipFile(WHEEL).namelist()
    assert "-abi3-" in WHEEL.name and WHEEL.stat().st_size < 40 << 20
    assert {"bucketline/py.typed", "bucketline/_native.pyi", "bucketline/_run/startup/sitecustomize.py"} <= {*names}
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    assert [name for name in names if re.search(r"\.so\b|stand.in|__pycache__", name)] == ["bucketline/_native.abi3.so"]


def test_its_library_links_only_the_systems_own(bare):
    (library,) = bare.parent.glob("lib/*/site-packages/bucketline/_native.abi3.so")
    linked = re.findall(r"^\s*(lib[\w+-]+)\.so", subprocess.check_output(["ldd", library], text=True), re.MULTILINE)
    assert "libc" in linked and {*linked} <= {"libc", "libm", "libgcc_s", "libdl", "libpthread", "librt"}


def test_auditwheel_confirms_its_manylinux_tag():
    tag = WHEEL.stem.rpartition("-")[2]
    verdict = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", WHEEL], text=True)
    assert tag.startswith("manylinux_") and f'following platform tag: "{tag}"' in " ".join(verdict.split())


def test_policies_are_started_and_checked_without_pytorch(bare):
    assert subprocess.run([bare / "python", "-c", "import torch"], capture_output=True).returncode == 1
    subprocess.run([bare / "bucketline", "policy", "new", "mine", "--lang", "rust"], check=True)
    assert Path("mine/Cargo.toml").is_file()
    assert "bucket" in subprocess.check_output([bare / "bucketline", "policy", "check", "size-cap"], text=True)


def test_a_record_is_viewed_without_pytorch(bare):
    record = Path(__file__).parents[1] / "fixtures" / "record-version-1.jsonl"
    command = [bare / "bucketline", "view", record, "--address", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as viewer:
        try:
            url = next(found[0] for line in viewer.stdout if (found := re.search(r"http://\S+", line)))
            assert Client(url).get("models/0/steps?last=1")
        finally:
            viewer.kill()


def test_commands_that_need_pytorch_say_how_to_get_it(bare):
    for command in ("demo", "doctor"):
        done = subprocess.run([bare / "bucketline", command], capture_output=True, text=True)
        assert done.returncode != 0 and "pip install torch" in done.stdout + done.stderr
        assert "Traceback" not in done.stderr
