"""`python -m jitnet`."""

import sys

from jitnet.cli import main

sys.exit(main())
