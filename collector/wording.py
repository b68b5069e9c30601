"""What messages are made with, in a terminal or a log."""


def for_terminal(text: str) -> str:
    """Spells out what a terminal would obey or hide: escapes, line breaks, direction marks, undecodable bytes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
