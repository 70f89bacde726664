import sys

from abupdate.cli import main

sys.exit(main())
