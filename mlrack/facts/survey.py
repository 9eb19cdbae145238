"""The records that survey.sh prints through records.sh: a kind, a name and a body each."""

import os
from collections import defaultdict


class Survey:
    def __init__(self, lines: list[str], separator: str) -> None:
        """Raises ValueError where the output is damaged or cut short."""
        self._records: dict[str, dict[str, bytes]] = defaultdict(dict)
        for record in bytes.fromhex("".join(lines)).split(separator.encode())[1:]:
            kind, name, body = record.split(b"\0", 2)
            self._records[kind.decode()][os.fsdecode(name)] = body
        if not self.has("end", "survey"):
            raise ValueError("the survey did not reach its end")
        #: Path -> why it could not be read.
        self.unreadable = {
            path: reason.rpartition(": ")[2].strip() or "it cannot be read"
            for path, reason in self.texts("unreadable").items()
        }

    def has(self, kind: str, name: str) -> bool:
        return name in self._records[kind]

    def bodies(self, kind: str) -> dict[str, bytes]:
        return self._records[kind]

    def texts(self, kind: str) -> dict[str, str]:
        return {name: body.decode(errors="replace") for name, body in self._records[kind].items()}

    def text(self, kind: str, name: str) -> str:
        """Empty where there is no such record."""
        return self._records[kind].get(name, b"").decode(errors="replace").strip()

    def file(self, path: str) -> str | None:
        """Empty where the file is absent, and None where it could not be read."""
        return None if path in self.unreadable else self.text("file", path)
