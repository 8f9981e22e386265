"""Rewriting the manual's figures, and the script that benchmarks are held against."""

import numpy as np
import pytest

import pgmbm
from benchmarks import chart, likelihoods, page
from benchmarks.plain import PlainMachine
from benchmarks.section import ROOT, Kernel, Target, figure, over_runs

PAGE = """Before.
<!-- measured: first -->
| old | table |

and a line
<!-- end -->
Between.
<!-- measured: second -->
<!-- end -->
"""


def test_only_the_named_blocks_are_rewritten_and_twice_is_once(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(PAGE)
    for _ in range(2):
        page.rewrite([path], {"first": r"new \1 µs"})
        expected = PAGE.replace("| old | table |\n\nand a line", r"new \1 µs")
        assert path.read_text(encoding="utf-8") == expected


def test_a_block_without_a_place_or_an_end_changes_nothing(tmp_path):
    path, text = tmp_path / "page.md", PAGE.replace("<!-- end -->\n", "", 1)
    path.write_text(text)
    with pytest.raises(LookupError, match="measured: first"):
        page.rewrite([path], {"first": "new", "second": "new"})
    assert path.read_text() == text


def test_no_block_of_the_manual_is_left_open():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = path.read_text(encoding="utf-8")
        assert len(page.BLOCK.findall(text)) == text.count("<!-- measured:"), path


@pytest.mark.parametrize(
    ("target", "cells"),
    [
        (Target("w", "p", 31.26, 25), "31.3x | at least 25x | met"),
        (Target("w", "p", 24.996, 25), "24.996x | at least 25x | **missed**"),
        (Target("w", "p", 0.61, 0.5, " s", at_most=True), "0.610 s | at most 0.5 s | **missed**"),
        (Target("w", "p", float("nan"), 4), "nanx | at least 4x | **missed**"),
        (Target("w", "p", 1234.5, None), "1,234x |  | "),
    ],
)
def test_a_missed_target_is_shown_as_missed(target, cells):
    assert page.target_table([target]).endswith(f"| w | p | {cells} |")


def test_a_ratio_is_published_as_its_median_and_range_with_the_most_typical_run():
    runs = [
        [Target("w", "p", a, 25), Target("v", "p", b, None)]
        for a, b in [(40, 2), (20, 3), (24, 1.9)]
    ]
    medians, typical = over_runs(runs)
    assert "| 24.0x (20.0 to 40.0) | at least 25x | **missed** |" in page.target_table(medians)
    assert typical == 2


def test_figures_keep_their_digits_across_a_power_of_ten():
    assert [figure(value) for value in (0.012345, 9.996, 99.96)] == ["0.0123", "10.0", "100"]


def test_a_share_is_of_the_highest_limit_seen():
    seen = [{"limits": dict.fromkeys(page.LIMITS, rate)} for rate in (50e9, 200e9)]
    kernel = Kernel("k", "c", 2.0, (100e9, "float32"), None)
    assert "50.0 GFLOP/s, 25% of float32" in page.kernel_table([kernel], page.highest_limits(seen))


def test_the_same_ratios_draw_the_same_chart(tmp_path):
    paths = [tmp_path / f"{name}.svg" for name in "ab"]
    for path in paths:
        chart.draw([Target("fast", "a peer", 40, 4), Target("slow", "another", 0.8, 1)], 2, path)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert all(label in paths[0].read_text() for label in ("40.0x", "0.800x"))


def test_the_plain_script_estimates_the_exact_log_z():
    rng = np.random.default_rng(0)
    pairs = {(f"v[{v}]", f"h[{v * k % 5}]"): rng.normal() for v in range(8) for k in (1, 2)}
    units = pgmbm.rbm(8, 5, rng=0).units
    model = pgmbm.Model.from_terms(pairs | {(u,): rng.normal() for u in units}, units=units)
    value, error = PlainMachine(model).log_partition(np.full(8, 0.3), 500, 100)
    assert abs(value - pgmbm.compile(model).log_partition().value) < 5 * error < 0.1


def test_a_record_replaces_only_its_own_row():
    old = "| a |\n| --- |\n| `best_mnist` | old |\n| other | 1 |"
    text = f"<!-- measured: likelihoods -->\n{old}\n<!-- end -->"
    cell = {"n_hidden": 2, "n_weights": 1000, "test_log_likelihood": -80.06}
    cell |= {"test_log_likelihood_exact": True, "test_log_likelihood_row_stderr": 0.1}
    rows = likelihoods.rows_of("best_mnist", [cell])["likelihoods"]
    first, second = likelihoods.merged(text, "likelihoods", rows).splitlines()[2:]
    assert first.startswith("| `best_mnist` | 1,000 | -80.1 |")
    assert second == "| other | 1 |"
