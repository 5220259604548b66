"""What `apply` changed and what it could not, in the log."""

from __future__ import annotations

import logging

_log = logging.getLogger("truefold.hf")


class Report:
    """Says each thing once, though a reason may come up again at every step."""

    def __init__(self) -> None:
        self._said: set[tuple[str, str]] = set()

    def changed(self, what: str) -> None:
        _log.info("truefold: %s", what)

    def kept(self, what: str, reason: str) -> None:
        if (what, reason) not in self._said:
            self._said.add((what, reason))
            _log.warning("truefold leaves %s unchanged: %s", what, reason)
