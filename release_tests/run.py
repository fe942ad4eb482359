"""Runs a folder of learning tests. Further options go to `rllib-llm test`."""

import argparse
import sys
from pathlib import Path

from rllib_llm.cli.main import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--yaml-sub-dir", required=True, help="a name under release_tests/, or any path"
    )
    parser.add_argument("--framework", choices=["torch"], default="torch")
    arguments, others = parser.parse_known_args()
    ours = Path(__file__).parent / arguments.yaml_sub_dir
    sys.exit(main(["test", str(ours) if ours.exists() else arguments.yaml_sub_dir, *others]))
