"""Runs llama.cpp's converter for each line of arguments on standard input, and answers with its status.

Its libraries take many seconds to import, so that is done once. Each run has a fork of its own, as the
converter keeps settings in its classes.
"""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path


def convert(script, arguments, log):
    with Path(log).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


def main(script):
    sys.path[0] = str(Path(script).parent)
    runpy.run_path(script)
    from transformers import AutoConfig, AutoTokenizer, GPT2Tokenizer  # noqa: F401

    for line in sys.stdin:
        run = multiprocessing.get_context("fork").Process(target=convert, args=(script, *json.loads(line)))
        run.start()
        run.join()
        print(run.exitcode, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
