"""python -m abupdate.host COMMAND...: runs a command in the tool tree."""

import os
import sys

from abupdate.errors import Error, explain
from abupdate.host import tools

try:
    command = [os.fspath(word) for word in tools.ensure().command(*sys.argv[1:])]
    os.execvp(command[0], command)
except (Error, OSError) as error:
    sys.exit(f"abupdate: {explain(error)}\n{explain(error).hint}")
