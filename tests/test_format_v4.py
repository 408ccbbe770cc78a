"""tests/fixtures/v4 has a study with its table of sites."""

import re

from etils import epath

from jaxacts.experiments.report.page import write_report
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.studies.summary import summarize_study
from tests.fixtures.v4 import cases


def test_report_has_the_saved_sites_as_text(tmp_path):
    summary = summarize_study(StudyDirectory(cases.DIRECTORY / "study").read())
    page = write_report(summary, epath.Path(tmp_path)).read_text()
    body = page.partition('<table id="sites">')[2].partition("</table>")[0].partition("<tbody>")[2]
    cells = re.sub("<.*?>", " ", body).split()
    assert cells == ["Twins/&lt;b&gt;tower/relu_0", "float32[32,4]", "2", "cases.py:18"]
