import sys

from matrixkit.cli.main import main

sys.exit(main())
