import sys

from kvfork.cli import main

sys.exit(main())
