"""``ferry-ep doctor``, which probes the machine and says what is wrong and how to mend it.

``examination`` runs the library's ``probes`` to collect facts. ``checks`` turns the facts into
findings, whose text is in ``advice``. ``report`` assembles those, and ``display`` prints them.
Under a launcher, ``distributed`` also tests the ``pairs`` of ranks.
"""
