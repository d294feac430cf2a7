"""``ferry-ep bench``, which checks and times dispatch and combine, or the whole layer.

``command`` turns the options into ``settings``, and starts ranks that each run ``suite``. Their
measurements become the ``report``, which ``display`` prints.
"""
