import sys

from matrixkit.frontends.cli import main

sys.exit(main())
