"""Brings a card up to date, and keeps what its user has written in it."""

import re
from difflib import SequenceMatcher

# One in a fence may hold empty lines.
_PARAGRAPH = re.compile(r"(?ms)^(`{3,})[^\n]*\n.*?^\1$|^[^\n]+(?:\n[^\n]+)*")


def _paragraphs(text: str) -> list[str]:
    return [found[0] for found in _PARAGRAPH.finditer(text)]


def _find(paragraph: str, text: str) -> re.Match[str] | None:
    """Editors trim the ends of lines, and align the columns of tables."""
    words = re.findall(r"-{3,}|\||[^\s|]+", paragraph)
    spelled = ("-{3,}" if word.startswith("---") else re.escape(word) for word in words)
    return re.search(r"(?m)^" + r"\s*".join(spelled) + r"(?=[ \t]*$)", text)


def _kind(paragraph: str) -> str:
    """Two versions of a paragraph begin alike."""
    return "---" if paragraph.startswith("---") else paragraph[:12]


def merged(edited: str, old: str, new: str) -> tuple[str, list[str]]:
    """Makes in `edited` the changes that lead from `old` to `new`, by paragraphs. Also gives the old ones
    that the user has changed or removed, and that therefore stay as the user left them."""
    before = _paragraphs(old)
    after = _paragraphs(new)
    text = edited.rstrip("\n")
    kept = []
    front = re.match(r"(?s)---\n.*?\n---", text)
    at = front.end() if front else 0  # where a new one goes
    for _, start, stop, first, last in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        gone = before[start:stop]
        for paragraph in after[first:last]:
            earlier = next((each for each in gone if _kind(each) == _kind(paragraph)), None)
            gone = [each for each in gone if each is not earlier]
            present = _find(paragraph, text)
            outdated = _find(earlier, text) if earlier and earlier != paragraph else None
            if outdated and (not present or outdated.end() > present.end()):  # a table may have lost a row
                text = text[: outdated.start()] + paragraph + text[outdated.end() :]
                at = outdated.start() + len(paragraph)
            elif present:
                at = present.end()
            elif earlier is None:
                text = f"{text[:at]}\n\n{paragraph}\n\n{text[at:].lstrip()}".rstrip()
                at = at + 2 + len(paragraph)
            elif earlier != paragraph:
                kept.append(earlier)
        for found in filter(None, (_find(paragraph, text) for paragraph in gone)):
            head = text[: found.start()].rstrip("\n")
            tail = text[found.end() :]
            at -= len(text) - len(head + tail) if at >= found.end() else 0
            text = head + tail
    return text.lstrip("\n") + "\n", kept
