import multiprocessing
import warnings

import pytest

from jaxir import JaxirError


def in_a_fork(function):
    """Runs it in a child, which must end well."""
    child = multiprocessing.get_context("fork").Process(target=function)
    with warnings.catch_warnings(action="ignore"):  # of the very deadlock that is being tested for
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def assert_refused_in_a_fork(*calls):
    def check():
        for call in calls:
            with pytest.raises(JaxirError, match="was forked"):
                call()

    in_a_fork(check)
