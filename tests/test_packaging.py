import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    uv = pytest.importorskip("uv", reason="needs uv").find_uv_bin()
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    shipped = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    own = {str(x.relative_to(SOURCE)) for x in SOURCE.rglob("*.*") if x.suffix != ".pyc"}
    assert {"ptekit/py.typed", "ptekit/report/page.html"} <= own <= shipped


def test_only_upstream_imports_a_private_module():
    private = re.compile(r"^\s*(?:from|import) (?:torch|executorch)\w*(?:\.\w+)*\._", re.MULTILINE)
    assert {x.relative_to(SOURCE).parts[1] for x in SOURCE.rglob("*.py") if private.search(x.read_text())} == {
        "upstream"
    }


def test_run_and_check_do_not_import_the_tracer():
    code = "import sys, ptekit.cli.run, ptekit.recheck; sys.exit('ptekit.capture' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
