"""What hawkBit writes."""

import pytest

from abupdate.sources.ddi import seconds_of


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("01:02:03", 3723),
        ("24:00:00", 86400),
        ("2:00:00:01", 172801),
        ("PT24H", 86400),
        ("P1DT1M0.5S", 86460),
        ("P400D", 7 * 86400),
        ("soon", 0),
        (None, 0),
    ],
)
def test_an_interval(text, seconds):
    assert seconds_of(text) == seconds
