"""Fails the test that leaks torch's state, and repairs the state before the next one runs.

Turn it on with `-p truefold.frameguard.pytest_plugin`. It stays idle, and imports nothing of
torch's, until something else has imported torch.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Generator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from truefold.frameguard.snapshots import Snapshot

_MARKER = "leaks_torch_state"


def _snapshots() -> ModuleType | None:
    if sys.modules.get("torch") is None:
        return None
    from truefold.frameguard import snapshots

    return snapshots


class _Audit:
    """Watches one test, from before its function-scoped fixtures until after them."""

    def __init__(self, item: pytest.Item) -> None:
        self.excused = item.get_closest_marker(_MARKER) is not None
        self.has_fixtures = False
        self.baseline = _now()

    def accept(self, before: Snapshot | None) -> None:
        """Takes what has changed since `before` off the test's account."""
        if snapshots := _snapshots():
            changes = snapshots.diff(before or snapshots.pristine())
            self.baseline = snapshots.rebased(self.baseline or snapshots.pristine(), changes)

    def settle(self) -> None:
        """Repairs the state, and fails the test if there was anything to repair."""
        snapshots = _snapshots()
        if snapshots is None:
            return
        # With no baseline, it was this test that imported torch.
        baseline = self.baseline or snapshots.pristine()
        changes = snapshots.diff(baseline)
        if not changes:
            return
        report = ["this test leaked torch state:", *(f"  {change}" for change in changes)]
        if any(change.name == "inference_mode" for change in changes):
            gc.collect()  # The abandoned scope changes the state once more when it is freed.
        try:
            snapshots.rebased(baseline, ()).restore()
        except RuntimeError as failure:
            self.excused = False
            report.append(str(failure))
        self.baseline = _now()
        if not self.excused:
            pytest.fail("\n".join(report), pytrace=False)


def _now() -> Snapshot | None:
    snapshots = _snapshots()
    return snapshots.snapshot() if snapshots else None


_AUDIT = pytest.StashKey[_Audit]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_MARKER}: the test may leak torch's state, which is repaired after it"
    )


@pytest.fixture(autouse=True)
def _frameguard_audit() -> None:
    """Marks where a test's own set-up begins and its own teardown ends.

    pytest sets up wider scopes first, and a plugin's autouse fixtures before the user's.
    """


def _begin(request: pytest.FixtureRequest) -> None:
    audit = request.config.stash[_AUDIT] = _Audit(request.node)

    def end() -> None:
        del request.config.stash[_AUDIT]
        audit.settle()

    request.addfinalizer(end)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    audit = request.config.stash.get(_AUDIT, None)
    if audit is None:
        if fixturedef.argname == "_frameguard_audit":
            _begin(request)
        return (yield)
    if fixturedef.scope == "function":
        # The arguments of `parametrize` are fixtures too, but have nothing to tear down.
        audit.has_fixtures |= fixturedef.func.__name__ != "get_direct_param_fixture_func"
        return (yield)
    # A wider fixture that the test asked for by name, once it was under way.
    before = _now()
    try:
        return (yield)
    finally:
        audit.accept(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    __tracebackhide__ = True
    try:
        result = yield
    except BaseException as error:
        # pytest holds on to the exception, and drops it in the middle of a later test.
        if snapshots := _snapshots():
            snapshots.release(error)
        raise
    audit = item.config.stash.get(_AUDIT, None)
    # A fixture or a finalizer may yet undo the change. Then the verdict waits for teardown.
    if audit and not audit.has_fixtures and "request" not in getattr(item, "fixturenames", ()):
        audit.settle()
    return result
