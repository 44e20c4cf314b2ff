"""Turns text into numbered words."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .._support import missing
from .._support.command import UserError

MAX_MIB = 8
MAX_VOCABULARY = 4000
MIN_WORDS = 100

# Among the older encodings the library could only guess.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# How Unicode's names begin in scripts that put no spaces between words. There each character counts as a word.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI ")


@dataclass(frozen=True)
class Corpus:
    words: list[int]
    """Numbered from the commonest. All words beyond `MAX_VOCABULARY` share the last number."""
    vocabulary_size: int
    description: str


def python_topics() -> Corpus:
    from pydoc_data.topics import topics

    return _number("Python's help topics", "\n".join(topics.values()))


def read(path: Path) -> Corpus:
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_MIB << 20)
            is_whole = not file.read(1)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from None
    if is_whole:
        return _number(name, _decode(name, data))
    return _number(f"the first {MAX_MIB} MiB of {name}", _decode(name, _without_last_word(data)))


def _without_last_word(data: bytes) -> bytes:
    """The limit on size may have cut a character in two, so this cuts after a blank, at a multiple of four bytes."""
    return data[: next((end for end in range(len(data), 0, -4) if data[end - 1] <= ord(" ")), len(data))]


def _decode(name: str, data: bytes) -> str:
    with missing.needs("--text", "charset_normalizer", "charset-normalizer"):
        import charset_normalizer
    if (text := charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()) is None:
        raise UserError(
            f"{name} holds binary data, or text that is not in UTF-8, UTF-16 or UTF-32. Convert text in an older "
            "encoding, for example with: iconv -f WINDOWS-1252 -t UTF-8"
        )
    return str(text)


def split_words(text: str) -> list[str]:
    """In lower case, without punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return text.translate({ord(character): _spaced(character) for character in set(text)}).split()


def _spaced(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":  # invisible, such as a soft hyphen
        return ""
    if category[0] not in "LMN":  # not a letter, mark or number
        return " "
    return f" {character} " if unicodedata.name(character, "").startswith(_UNSPACED) else character


def _number(name: str, text: str) -> Corpus:
    words = split_words(text)
    if len(words) < MIN_WORDS:
        raise UserError(f"{name} is too short: training needs {MIN_WORDS} words or more, and it has {len(words)}")
    counts = Counter(words)
    if len(counts) == 1:
        raise UserError(f"{name} repeats one word, which leaves nothing to predict; give another text")
    numbers = {word: number for number, (word, _) in enumerate(counts.most_common(MAX_VOCABULARY))}
    description = f"{name}, {len(words):,} words, {len(counts):,} different"
    if len(counts) > MAX_VOCABULARY:
        description += f" (all but the {MAX_VOCABULARY:,} commonest count as one)"
    numbered = [numbers.get(word, MAX_VOCABULARY) for word in words]
    return Corpus(numbered, max(numbered) + 1, description)
