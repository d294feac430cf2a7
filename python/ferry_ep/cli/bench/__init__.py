"""``ferry-ep bench``: ``command`` makes the ``settings``, and every rank runs ``suite``."""
