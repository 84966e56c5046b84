from ocr_eval.error_analysis import find_ngram_overlap, find_top_confusions, find_worst_lines

LABELS = ["ba bà", "cá cám", "ba"]
PREDICTIONS = ["ba ba", "ca cam!", "ba"]


def test_find_worst_lines_sorts_incorrect_lines_by_cer():
    assert [error.line for error in find_worst_lines(LABELS, PREDICTIONS)] == [1, 0]


def test_find_top_confusions_sorts_edits_by_count():
    confusions = find_top_confusions(LABELS, PREDICTIONS)
    actual = [(confusion.written, confusion.read, confusion.count) for confusion in confusions]
    assert actual == [("á", "a", 2), ("à", "a", 1), ("", "!", 1)]


def test_find_ngram_overlap_requires_six_consecutive_words():
    test_texts = ["một hai ba bốn năm sáu bảy", "một hai ba bốn năm tám", "hai ba"]
    assert find_ngram_overlap(test_texts, ["Không, HAI ba bốn, năm sáu bảy!", "một hai ba bốn năm"]) == {0}


def test_find_ngram_overlap_matches_whole_short_labels():
    assert find_ngram_overlap(["Hà Nội", "Huế", "Nội", "!"], ["hà nội.", "Huế", "?"]) == {0, 1}
