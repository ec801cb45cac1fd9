"""`python train.py ARGS` is the installed `clod ARGS`."""

from clod_torch.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
