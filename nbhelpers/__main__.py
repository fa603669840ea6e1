"""`python -m nbhelpers`, for when the command is not on the PATH."""

import sys

from nbhelpers.tools.cli import main

sys.exit(main())
