import sys

from nni_compress.cli import main

if __name__ == "__main__":
    sys.exit(main())
