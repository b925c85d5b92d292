import sys

from kvfork.frontends.cli import main

sys.exit(main())
