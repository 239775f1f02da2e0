import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gridarena.server.web.pages.charts import build_histogram
from gridarena.server.web.pages.templating import render_markdown


@given(
    st.lists(st.tuples(st.integers(-10_000, 10_000), st.booleans()), min_size=1, max_size=60),
    st.sampled_from([0.0001, 0.5, 100.0]),
)
def test_bars_are_labelled_by_the_returns_in_them(episodes, unit):
    steps, solved = map(np.array, zip(*episodes, strict=True))
    returns = (steps * unit).round(4)
    slots = build_histogram(returns, solved)
    bars = [(float(bar.low.replace(",", "")), float(bar.high.replace(",", "")), bar.count) for bar in slots if bar]
    assert len(slots) <= 33
    assert bars == sorted(bars)
    assert sum(count for _, _, count in bars) == len(returns)
    for low, high, count in bars:
        assert {low, high} <= set(returns.tolist())
        assert count == ((low <= returns) & (returns <= high)).sum()


def test_failures_do_not_compress_the_other_returns_into_one_bar():
    bars = build_histogram(np.array([0, 0, 0.95, 0.96, 0.97]), np.array([False, False, True, True, True]))
    assert [(bar.low, bar.is_failure) for bar in bars] == [
        ("0", True),
        ("0.95", False),
        ("0.96", False),
        ("0.97", False),
    ]


def test_an_external_image_becomes_one_escaped_link():
    assert render_markdown('![a <b> "c"](https://example.org/a.png)') == (
        '<p><a href="https://example.org/a.png">Image: a &lt;b&gt; &#34;c&#34;</a></p>\n'
    )
    assert render_markdown("[![badge](https://example.org/a.png)](https://example.org)").count("<a ") == 1


def test_a_local_image_stays_an_image():
    assert "<img" in render_markdown("![logo](/static/logo.svg)")
