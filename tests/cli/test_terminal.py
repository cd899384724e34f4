"""`jaxir chat` in a terminal. Its model only says what it was asked, which shows the conversation."""

import os
import pty
import select
import subprocess
import sys

import pytest

from tests.support.data import ROOT

PROGRAM = """
from types import SimpleNamespace as Some
from jaxir.cli import main, options

def chat(messages, **_):
    asked = [each["content"] for each in messages[::2]]
    yield Some(text=f"{asked} heard", reasoning="", finish_reason="stop")

options.load = lambda *_, **__: Some(can_chat=True, chat=chat, model=Some(lexicon=Some(_metadata={})))
main()
"""
READY = "\x1b[?2004h"  # which asks the terminal to mark pastes


@pytest.fixture
def terminal():
    """A function that presses keys and reads up to some text and the next prompt."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def press(keys, until):
        os.write(ours, keys.encode())
        shown = ""
        while READY not in shown.partition(until)[2]:
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 4096).decode()
        return shown

    with subprocess.Popen([sys.executable, "-c", PROGRAM, "chat"], env=environment, **streams) as process:
        os.close(theirs)
        try:
            press("", "/help lists")
            yield press
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)


def test_a_paste_is_one_message_and_ctrl_c_keeps_the_conversation(terminal):
    assert r"['a\n\n/exit\nb'] heard" in terminal("\x1b[200~a\r\r/exit\rb\x1b[201~\r", "heard")
    terminal("half a li\x03", "half a li")
    terminal("\x03", "/exit leaves")
    assert r"['a\n\n/exit\nb', 'c\nd'] heard" in terminal("c\x1b\rd\r", "heard")
    assert "/clear" in terminal("/help\r", "Ctrl-C")
    assert r"['not\nmarked'] heard" in terminal("/clear\rnot\nmarked\r", "heard")
