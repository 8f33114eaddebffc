import sys

from jaggraph._apps.train.main import main

sys.exit(main())
