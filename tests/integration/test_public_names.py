"""Public names are promised for ever, so a change to one must show in the diff."""

import difflib

from tests.integration import public_names


def test_the_names_and_signatures_are_the_pinned_ones():
    pinned, actual = public_names.PINNED.read_text(), public_names.listing()
    changes = difflib.unified_diff(
        pinned.splitlines(), actual.splitlines(), "pinned", "actual", n=0, lineterm=""
    )
    assert pinned == actual, "\n".join([*changes, f"If that is meant: {public_names.REFRESH}"])
