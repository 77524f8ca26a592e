"""A call that was cut short must never look complete, even if only its closing tag is missing."""


class BraceHolder:
    """Keeps a trailing `}` back, so that a call's arguments parse only once it is complete."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, fragment: str) -> str:
        text = self._held + fragment
        trimmed = text.rstrip()
        cut = len(trimmed) - 1 if trimmed.endswith("}") else len(text)
        self._held = text[cut:]
        return text[:cut]

    def close(self) -> str:
        return self._held
