import numpy as np
import pytest

from ocr_eval.metrics import compute_bootstrap_rates, compute_estimates, compute_raw_error_rates, count_errors

EDIT_COUNTS = np.random.default_rng(0).integers(1, 30, 60)


def compute_rates(edit_counts):
    """Return the bootstrap rates of 40-character lines with the given numbers of deletions."""
    return compute_bootstrap_rates([count_errors("a" * 40, "a" * (40 - count)) for count in edit_counts])


def test_count_errors_ignores_spaces_next_to_punctuation():
    assert count_errors('nói : " Sao vậy ? " .', 'nói: "Sao vậy?".')[2:6] == (0, 0, 0, 0)


def test_count_errors_counts_spaces_between_words():
    assert count_errors("sao vậy", "saovậy").character_edits == 1


def test_compute_raw_error_rates_counts_spaces_next_to_punctuation():
    assert compute_raw_error_rates(["a b !"], ["a b!"]) == pytest.approx((1 / 5, 2 / 3))


def test_compute_estimates_returns_rate_of_whole_test_set():
    assert compute_estimates(compute_rates(EDIT_COUNTS))["cer"].value == pytest.approx(100 * EDIT_COUNTS.mean() / 40)


def test_paired_bootstrap_detects_gain_smaller_than_unpaired_intervals():
    worse, better = compute_rates(EDIT_COUNTS), compute_rates(EDIT_COUNTS - 1)
    assert compute_estimates(better)["cer"].high > compute_estimates(worse)["cer"].low
    change = compute_estimates({"cer": better["cer"] - worse["cer"]})["cer"]
    assert (change.low, change.high) == pytest.approx((-2.5, -2.5))


def test_count_errors_ignores_unicode_normalization_form():
    assert count_errors("ệ", "e\u0323\u0302").exact_lines == 1


def test_count_errors_counts_each_error_type():
    assert count_errors("Việt Nam đẹp", "viet Nam đẹ") == (12, 3, 3, 2, 2, 1, 1, 0)
