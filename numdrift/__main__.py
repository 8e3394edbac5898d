import sys

from numdrift.cli import main

sys.exit(main())
