"""A defect is stored as text, and is read back whatever its script is called."""

import pytest
from support.planning import planned

from matrixkit.check.findings import Rule
from matrixkit.check.review import review
from matrixkit.model.defect import Defect, DefectKind

# As every release has stored them.
STORED = {
    DefectKind.FOLDER: "is a folder, not a script",
    DefectKind.IGNORED: "is absent from the source: git ignores it",
    DefectKind.ABSENT: "is absent from the source",
    DefectKind.UNREADABLE: "cannot be read: Permission denied",
    DefectKind.EMPTY: "is empty",
    DefectKind.CRLF: "has Windows (CRLF) line endings, which bash cannot read: "
    "save it with LF, and add '*.sh text eol=lf' to .gitattributes",
}


@pytest.mark.parametrize("kind", DefectKind)
@pytest.mark.parametrize("script", ["a/run.sh", "CRLF/it is empty"])
def test_a_stored_defect_is_read_back(script, kind):
    stored = f"{script} {STORED[kind]}"
    defect = Defect.parse(stored)
    assert (defect.script, defect.kind, str(defect)) == (script, kind, stored)


def test_check_does_not_take_a_folder_s_name_for_the_defect(checkout):
    checkout.write({"examples/CRLF/other.txt": "x"})
    discover = {"root": "examples", "dirs": "*", "script": "run.sh"}
    project = planned(checkout, suites={"s": {"discover": discover}})
    findings = review(project, project.cells, "2030-01-01").findings
    assert [finding.rule for finding in findings] == [Rule.ABSENT_SCRIPT]
