import sys

from rllib_llm.cli.main import main

sys.exit(main())
