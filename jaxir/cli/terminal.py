"""Reads a person's messages from a terminal."""

import select
import sys
from collections.abc import Collection, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output


def typed_messages(commands: Collection[str]) -> Iterator[str]:
    """Until Ctrl-D. A paste is one message, and Ctrl-C drops only what is being typed."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        if _more_has_come(event) and event.current_buffer.text.strip() not in commands:
            break_line(event)
        else:
            event.current_buffer.validate_and_handle()

    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                print("[Ctrl-D or /exit leaves]", file=sys.stderr)
        except EOFError:
            return


def _more_has_come(event: KeyPressEvent) -> bool:
    """This tells a paste that the terminal did not mark, such as one made while the model was writing."""
    queued = any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue)
    return queued or bool(select.select([sys.stdin], [], [], 0)[0])
