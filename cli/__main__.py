import sys

from cachelane.cli.main import main

sys.exit(main())
