import sys

from certmark.cli import main

sys.exit(main())
