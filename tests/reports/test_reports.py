import json
import math
from xml.etree import ElementTree

from lendstream.reports import Section, bullets, charts, figures, render_report, tables, warning


def test_text_stays_text_everywhere():
    text = '"><b>{0}&'
    blocks = [
        text,
        warning(text),
        bullets([text]),
        figures({text: text}),
        tables.folded(text, tables.table([text], [[text]], text)),
        charts.line(text, {text: ([0, 1], [0, 1]), "b": ([0], [0])}, text, text, x_names=[text, text]),
        charts.bars(text, {text: 1}),
    ]
    page = render_report(text, [Section(text, blocks)], text)
    assert "<b>" not in page
    assert page.count("&#34;&gt;&lt;b&gt;{0}&amp;") == 24


def test_numbers_are_written_and_set_to_the_right():
    table = ElementTree.fromstring(tables.table(["a", "b", "c"], [["x", 1234, 0.12345], ["y", None, math.nan]]))
    cells = [(cell.text, cell.get("class")) for cell in table.iter("td")]
    assert cells[:3] == [("x", "left"), ("1,234", "right"), ("0.123", "right")]
    assert cells[4:] == [(tables.MISSING, "right")] * 2


def test_a_line_skips_gaps_and_thins_long_series_but_keeps_their_ends():
    xs = range(10_000)
    chart = charts.line("t", {"a": (xs, [math.nan if x == 34 else x for x in xs]), "empty": ([], [])}, "x", "y")
    points = json.loads(next(ElementTree.fromstring(chart).iter("canvas")).get("data-chart"))["series"][0]["points"]
    assert 100 < len(points) <= 301
    assert (points[0], points[-1]) == ({"x": 0, "y": 0}, {"x": 9999, "y": 9999})
