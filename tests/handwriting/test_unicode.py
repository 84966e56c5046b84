from handwriting.unicode import clean_text, compose, decompose, strip_marks, to_title, to_upper
from tests.utils import ACCENTED_LETTERS

VIETNAMESE_LETTERS = "".join(sorted(ACCENTED_LETTERS))


def test_compose_inverts_decompose():
    assert compose(decompose(VIETNAMESE_LETTERS)) == VIETNAMESE_LETTERS


def test_strip_marks_returns_base_letters():
    assert set(strip_marks(VIETNAMESE_LETTERS).lower()) == set("adeiouy")


def test_clean_text_normalizes_whitespace_and_invisible_characters():
    assert clean_text("\ufeff Vie\u0323\u200b\u0302t\u00a0\t Nam\u00ad\r\n") == "Việt Nam"


def test_to_upper_removes_greek_accents():
    assert to_upper("καλημέρα", "el") == "ΚΑΛΗΜΕΡΑ"


def test_to_title_handles_dutch_digraph_and_apostrophe():
    assert to_title("ijs don't", "nl") == "IJs Don't"
