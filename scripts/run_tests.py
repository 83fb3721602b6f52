"""Install the project into .venv and run the tests. Needs only Python and Java. Arguments go to pytest."""

import os
import sys

from environment import run_program

arguments = sys.argv[1:]
if not arguments:
    # The whole suite often waits for servers and subprocesses, so two single-threaded workers are faster.
    arguments = ["--numprocesses", "2", "--dist", "loadfile"]
    os.environ.setdefault("OMP_NUM_THREADS", "1")
run_program("test", "pytest", *arguments)
