"""Reading which of the options A to J is chosen."""

import re

from grpojax.rewards.answers import final_part, marked

_IN_A_WORD = r"(?:[^\W\u3040-\u9fff\uac00-\ud7af]|['’])"  # Chinese has no spaces between words.
_LONE = re.compile(rf"(?<!{_IN_A_WORD})[A-J](?!{_IN_A_WORD})")
_WORDS = re.compile(
    r"\bI(?= (?!is\b|or\b)[a-z])|(?:^|(?<=[.!?] ))A(?= (?!is\b|or\b|and\b)[a-z])", re.MULTILINE
)
_FRAME = re.compile(r"\\(?:text|math)\w*|\\[ ,()\[\]]|[{}$*`\"]")
_OTHER_MARKERS = re.compile(r"(?i:\b(?:correct|right|best) (?:option|choice) is\b)|[故应以]选")
_LEADING = re.compile(r"\s*[(\[]?(?:(?P<upper>[A-J])\b|(?P<lower>[a-j])(?=[)\].]|\s*$))")
_SEVERAL = re.compile(r"[)\].]?(?:[\s,/&、]|\bor\b|\band\b)+\(?[A-J](?:[).,]|\s*$| or | and )")
_LABEL = re.compile(r"^\s*\(?([A-J])[.):] ", re.MULTILINE)


def chosen_letter(text: str) -> str | None:
    """Read the last letter that is marked as the answer, else one that opens or ends the text."""
    text = _OTHER_MARKERS.sub("Answer: ", final_part(text))
    for _, clause, is_boxed in marked(text):
        clause = _without_words(clause)
        if leading := _LEADING.match(clause):
            return None if _SEVERAL.match(clause, leading.end()) else _letter(leading)
        if (letters := _LONE.findall(clause)) or is_boxed:
            return letters[-1] if letters else None
    text = _without_words(text)
    if _LABEL.match(text) and len(labels := _LABEL.findall(text)) == 1:
        return str(labels[0])
    return next(reversed(_LONE.findall(text)), None) or _alone(text)


def whole_letter(answer: str) -> str | None:
    """Read an answer that is one letter, perhaps with its option's text, or that marks one."""
    answer = final_part(answer)
    if found := marked(answer):
        return chosen_letter(answer) if _LONE.search(found[0].text.upper()) else None
    answer = _FRAME.sub("", answer)
    if label := _LABEL.match(answer):
        is_one = not _SEVERAL.match(answer, label.end(1)) and len(_LABEL.findall(answer)) == 1
        return label[1] if is_one else None
    return _alone(answer)


def _without_words(text: str) -> str:
    """Drop LaTeX and emphasis, and the I and A of "I think" and "A cat"."""
    return _WORDS.sub("", _FRAME.sub("", text))


def _letter(leading: re.Match[str]) -> str:
    return (leading["upper"] or leading["lower"]).upper()


def _alone(text: str) -> str | None:
    match = re.fullmatch(r"\s*(?:option |choice )?[(\[]?([a-j])[)\]]?\.?\s*", text, re.IGNORECASE)
    return match[1].upper() if match else None
