"""What `--help` shows."""

import re

import pytest
from helpers import invoke

from mmcap.cli import app


@pytest.mark.parametrize("command", ["", *(one.name for one in app.registered_commands)])
def test_no_flag_seems_to_take_a_value(command):
    shown = invoke(*command.split(), "--help")
    assert re.search(r"--help +Show this", shown)
    assert "<bool" not in shown


def test_an_option_with_a_value_still_shows_its_type():
    assert re.search(r"--lang +(<str>|TEXT)", invoke("compare", "--help"))
