"""Spells a question and a text the same way, whatever their script, case or accents."""

from __future__ import annotations

import re
import unicodedata

MOST_TERMS = 24
_LONGEST_QUESTION = 2000
# These scripts put no space between words, or glue particles on. So each pair of characters is a term.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_WORD = re.compile(f"[{_UNSPACED}]+|(?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])+")
_ACCENT_OR_SURROGATE = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\ud800-\udfff]")
_BARE_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "\u0131": "i"}
_CAMEL_CASE = re.compile(r"[A-Z](?<=[a-z0-9][A-Z])|[A-Z](?<=[A-Z][A-Z])(?=[a-z]{2})")
_MIXED_CASE_WORD = re.compile(r"\b[A-Z]*+[a-z0-9]++[A-Z]\w*")
_ABOUT_THE_USER = re.compile(r"\b(?:did|has) the user\b")
_STOP_WORDS_BY_LANGUAGE = (
    "a about again ago all allowed also am an and any are as at be been before being but by called can could d did "
    "didn do does doesn don earlier exact exactly for from get got had has have he her here his how i if in into is "
    "isn it its just ll m many me mention mentioned much my need of on or our please previously re remember remind s "
    "said say she should so some supposed t tell than that the their them then there these they this those to told "
    "us ve want wanted was wasn we were what when where which who whom whose why will with would you your",
    "das dem den der die ein eine fur haben hat ich ist sein sind und von wann warum welche welcher wer wie wir wo zu",
    "au ce comment dans de des du est et je la le les nous ou pour pourquoi quand que quel quelle qui un une",
    "como con cual cuando donde el en es las los o os para por qual se um uma una y",
    "в где для и как какая какои каком какую когда кто мы на по почему у что это я",  # noqa: RUF001
)
_STOP_WORDS = frozenset(" ".join(_STOP_WORDS_BY_LANGUAGE).split())


def fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    folded = _ACCENT_OR_SURROGATE.sub("", unicodedata.normalize("NFKD", text).casefold())
    for letter, bare in _BARE_LETTERS.items():
        folded = folded.replace(letter, bare)
    return unicodedata.normalize("NFC", folded)  # puts Hangul and kana together again


def is_unspaced(term: str) -> bool:
    return _UNSPACED_RUN.match(term) is not None


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(len(run))]


def _split_camel_case(text: str) -> str:
    return _CAMEL_CASE.sub(r" \g<0>", text)


def searchable(text: str) -> str:
    """For a tokenizer that splits at spaces and punctuation."""
    split = _split_camel_case(text)
    if split != text:
        split += " " + " ".join(_MIXED_CASE_WORD.findall(text))
    folded = fold(split)
    if folded.isascii():
        return folded
    return _UNSPACED_RUN.sub(lambda run: f" {' '.join(_pairs(run[0]))} ", folded)


def words_of(text: str) -> list[str]:
    return _WORD.findall(searchable(text))


def of_question(question: str) -> list[str]:
    """In order, and without the words that only make it a question."""
    words = []
    folded = fold(_split_camel_case(question[:_LONGEST_QUESTION]))
    for word in _WORD.findall(_ABOUT_THE_USER.sub("did", folded)):
        if is_unspaced(word) and len(word) > 1:
            words += _pairs(word)[:-1]
        else:
            words.append(word)
    telling = [word for word in words if word not in _STOP_WORDS]
    return list(dict.fromkeys(telling or words))[:MOST_TERMS]


def root(term: str) -> str:
    """The start that a word's other forms share, in most languages."""
    if len(term) < 4 or not term.isalpha():
        return term
    if len(term) == 4:
        return term.removesuffix("s")
    length = max(4, min(6, len(term) - 2))
    return term[:length].removesuffix("i") if term.endswith(("ies", "ied")) else term[:length]
