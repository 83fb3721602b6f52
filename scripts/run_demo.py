"""Install the project into .venv and run `gmv demo`. Needs only Python and Java."""

import sys

from environment import run_program

run_program("chem", "gmv", "demo", *sys.argv[1:])
