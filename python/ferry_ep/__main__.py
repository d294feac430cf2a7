"""``python -m ferry_ep``, which is also how torchrun starts the command."""

from ferry_ep.cli import main

if __name__ == "__main__":
    main()
