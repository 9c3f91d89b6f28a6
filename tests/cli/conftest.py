"""Calling the command line within the test's own process."""

import pytest

from jitnet.cli import main


@pytest.fixture
def jitnet(capsys):
    """Gives a line's exit status, its output and its errors."""

    def call(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
