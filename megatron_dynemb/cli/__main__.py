import sys

from megatron_dynemb.cli import main

if __name__ == "__main__":
    sys.exit(main())
