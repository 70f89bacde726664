"""Which of a project's other files count as a build's inputs, so that `push` names their changes."""

from abupdate.build.project import builds
from trees import put


def test_a_local_channel_and_reports_are_no_inputs(tmp_path):
    for name in ("site/app_1.0_0f.abu", "site/stable.index", "site/stable.rollout", "reports/0f.report"):
        put(tmp_path, name, "changes all the time")
    put(tmp_path, "site/logo.svg", "a script may read this")
    assert list(builds.others(tmp_path, [], has_scripts=True)) == ["site/logo.svg"]
