import sys

from gpuwatch_tui.cli import main

sys.exit(main())
