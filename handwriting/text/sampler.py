"""Sample the text for each sample index."""

from collections.abc import Callable
from functools import cache, partial
from itertools import filterfalse

import numpy as np

from handwriting.text.addresses import estimate_min_length, rewrite_titles
from handwriting.text.config import ProseSourceConfig, SourceConfig, TemplateSourceConfig, TextConfig, WordsSourceConfig
from handwriting.text.conventions import insert_marks, move_tones, rewrite_punctuation
from handwriting.text.corpus import Corpus, Document, read_nltk_corpus, split_sentences
from handwriting.text.filtering import MAX_UNSUPPORTED_FRACTION, LineFilter, TextFilterStats
from handwriting.text.templates import TemplateEngine
from handwriting.text.vocabulary import load_vocabulary
from handwriting.unicode import clean_text, to_lower, to_title, to_upper, wrap_text
from handwriting.utils.errors import UserError
from handwriting.utils.rng import choose_weighted_index, create_rng, permute_index
from handwriting.utils.storage import compute_json_digest, get_file_version, stream_text_lines

_VALIDATION_LINE_COUNT = 500
_MAX_ATTEMPTS = 200
_MAX_TEMPLATE_ATTEMPTS = 10
# A checkpoint without digits or punctuation supports about 25% of a recipe's lines; one for another language far fewer.
_MAX_RESTRICTED_UNSUPPORTED_FRACTION = 0.85


class TextSampler:
    """Maps a sample index to a line of text, deterministically for a given `config` and `seed`.

    `supports_character` tells whether any generator of the run supports a character. With `restrict_alphabet`, the
    built-in sources skip lines with other characters instead of raising. It does not apply to the user's files.
    """

    def __init__(
        self,
        config: TextConfig,
        seed: int,
        supports_character: Callable[[str], bool],
        *,
        restrict_alphabet: bool = False,
    ) -> None:
        characters = config.characters
        self.stats = TextFilterStats()
        self._config, self._seed = config, seed
        self._is_supported = cache(lambda character: character in characters and supports_character(character))
        if restrict_alphabet:
            self.stats.left_out = "".join(sorted(filterfalse(supports_character, characters)))
        self._tolerance = _MAX_RESTRICTED_UNSUPPORTED_FRACTION if self.stats.left_out else MAX_UNSUPPORTED_FRACTION
        self._digests: list[str] = []
        documents = [Document(str(path), get_file_version(path), stream_text_lines(path)) for path in config.files]
        self._user_corpus = self._load_corpus(documents) if documents else None
        if not documents:
            self._open_sources()

    @property
    def digest(self) -> str:
        """A digest of the input files, and of the word and name lists that libraries supply."""
        return compute_json_digest(self._digests)

    def sample_line(self, index: int) -> str:
        """Return the text of sample `index`. Lines of `config.files` are shuffled, and each is used once per epoch."""
        if corpus := self._user_corpus:
            epoch, position = divmod(index, len(corpus))
            return corpus.read_line(permute_index(position, len(corpus), self._seed, epoch))
        rng = create_rng(self._seed, "text", index)
        for _ in range(_MAX_ATTEMPTS):
            text = self._sample_text(rng)
            if text and all(map(self._is_supported, text)):
                return text
        raise UserError(f"text.sources: no supported line in {_MAX_ATTEMPTS} attempts; check text.alphabet")

    def sample_each_source(self, line_count: int) -> dict[int, list[str]]:
        """Return `line_count` lines of each available source, keyed by its index in `config.sources`."""
        rng = create_rng(0, "source samples")
        return {index: [source(rng) for _ in range(line_count)] for index, source in self._sources.items()}

    def _load_corpus(self, documents: list[Document], tolerance: float = MAX_UNSUPPORTED_FRACTION) -> Corpus:
        corpus = Corpus(documents, LineFilter(self._config.max_length, self._is_supported, tolerance))
        self.stats.merge(corpus.stats)
        self._digests.append(corpus.digest)
        return corpus

    def _open_sources(self) -> None:
        self._templates = TemplateEngine(self._config)
        configs = dict(enumerate(self._config.sources))
        self._sources = {index: source for index, config in configs.items() if (source := self._open_source(config))}
        if not self._sources:
            raise UserError("text.sources: no source is available; add one, or use --text")
        weights = [config.weight if index in self._sources else 0 for index, config in configs.items()]
        self._cumulative_weights = np.cumsum(weights)
        self._truncate_templates = False
        if not self._sample_text(create_rng(0, "length check")):  # no source ever fits text.max_length
            self._truncate_templates = True
        rng = create_rng(0, "start-up sample")
        lines = [self._sample_text(rng) for _ in range(_VALIDATION_LINE_COUNT)]
        line_filter = LineFilter(self._config.max_length, self._is_supported, self._tolerance)
        self._digests.append(compute_json_digest(list(line_filter.filter_lines(lines, "text.sources"))))

    def _open_source(self, source: SourceConfig) -> Callable[[np.random.Generator], str] | None:
        """Return a function that samples a line from `source`, or None if its corpus is not installed."""
        if isinstance(source, TemplateSourceConfig):
            self._templates.resolve_fields(source.template)
            return lambda rng: self._templates.fill_template(source.template, rng, {})
        if isinstance(source, WordsSourceConfig):
            vocabulary = load_vocabulary(self._config.language, self._config.characters)
            return partial(vocabulary.sample_line, source, use_spaces=self._config.spaces)
        if isinstance(source, ProseSourceConfig):
            documents = [
                Document(str(path), ["prose", get_file_version(path)], split_sentences(stream_text_lines(path)))
                for path in source.files
            ]
            corpus = self._load_corpus(documents)
        elif prose := read_nltk_corpus(source.corpus, source.files):
            sentences = split_sentences(prose.splitlines())
            document = Document(f"NLTK corpus {source.corpus}", compute_json_digest(prose), sentences)
            corpus = self._load_corpus([document], self._tolerance)
        else:
            self.stats.absent_corpora.append(source.corpus)
            return None
        return lambda rng: corpus.read_line(int(rng.integers(len(corpus))))

    def _randomize_case(self, text: str, rng: np.random.Generator) -> str:
        case = self._config.case
        index = int(np.searchsorted(np.cumsum([case.upper, case.lower, case.title]), rng.random(), side="right"))
        return (to_upper, to_lower, to_title)[index](text, self._config.language) if index < 3 else text

    def _apply_conventions(self, text: str, source: SourceConfig, rng: np.random.Generator) -> str:
        """Rewrite a line of `source`. A convention that is not set draws nothing from `rng`."""
        config = self._config
        if config.address_titles and isinstance(source, TemplateSourceConfig):
            titles, quantile = config.address_titles, rng.random()
            if not self._truncate_templates and estimate_min_length(text, titles, quantile) > config.max_length:
                return text  # the caller resamples it
            text = rewrite_titles(clean_text(text), titles, quantile)
        if config.punctuation.insert and isinstance(source, WordsSourceConfig):
            text = insert_marks(text, config.punctuation.insert, rng)
        if config.tone_on_second_vowel is not None:
            text = move_tones(text, to_second_vowel=rng.random() < config.tone_on_second_vowel)
        text = clean_text(self._randomize_case(text, rng))
        return rewrite_punctuation(text, config.punctuation, rng, use_spaces=config.spaces)

    def _sample_text(self, rng: np.random.Generator) -> str:
        """Return a line of at most `max_length`, or "". Long templates are resampled; other text is truncated."""
        for _ in range(_MAX_ATTEMPTS):
            index = choose_weighted_index(rng, self._cumulative_weights)
            can_truncate = self._truncate_templates or not isinstance(self._config.sources[index], TemplateSourceConfig)
            for _ in range(_MAX_TEMPLATE_ATTEMPTS):  # retry within the source, so that it keeps its weight
                # The conventions come before the length check, because they can lengthen the text.
                text = self._apply_conventions(self._sources[index](rng), self._config.sources[index], rng)
                if can_truncate or len(text) <= self._config.max_length:
                    return wrap_text(text, self._config.max_length)[0]
        return ""
