import subprocess
import sys

import pytest
from support.reporting import RecordBuilder

from matrixkit.report import formats
from matrixkit.report.invocation import Invocation


@pytest.mark.parametrize("name", formats.DOCUMENTS)
def test_each_format_names_the_cell(name, tmp_path, capfd):
    record = RecordBuilder(tmp_path).add("suite/engine", "failed").finish()
    formats.write(name, record, Invocation())
    assert "suite/engine" in capfd.readouterr().out


def test_the_table_imports_no_format():
    script = "import sys, matrixkit.report.formats; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {*formats.DOCUMENTS.values(), "rich", "jinja2"} & set(imported)
