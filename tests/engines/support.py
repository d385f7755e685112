"""Turns backends into pytest parameters."""

import itertools

import pytest

from tests.harness.backends import BACKENDS, Unavailable
from tests.harness.memory import UNDER_CHECKER

SHORT_TIMEOUT = pytest.mark.timeout(25, method="thread", func_only=True)


def reason_to_skip(backend):
    try:
        backend.open()
    except Unavailable as reason:
        return str(reason)
    return None


def over_backends(names="", values=lambda backend: [()], prefixes="", backends=BACKENDS, timeout=SHORT_TIMEOUT):
    """Parametrises a test by `backend`, and by `names` with the tuples that `values` gives for each backend.
    A backend that this machine cannot run gets one skipped test."""
    parameters = []
    for backend in backends.values():
        if not backend.name.startswith(prefixes):
            continue
        marks = [getattr(pytest.mark, backend.marker)] if backend.marker else []
        if backend.device == "cuda" and not UNDER_CHECKER:
            marks.append(timeout)
        rows = values(backend)
        if reason := reason_to_skip(backend):
            marks, rows = [*marks, pytest.mark.skip(reason=reason)], itertools.islice(rows, 1)
        parameters += [pytest.param(backend, *row, marks=marks, id="-".join(map(str, (backend, *row)))) for row in rows]
    return pytest.mark.parametrize(["backend", *names.split()], parameters)
