import sys

from jaggraph._train.main import main

sys.exit(main())
