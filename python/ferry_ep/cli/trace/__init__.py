"""``ferry-ep report`` and ``ferry-ep compare``, which read what ``FERRY_TRACE`` wrote.

``file`` decodes one rank's records, ``operations`` interprets them, and ``folder`` groups the
ranks. ``failures`` and ``slowness`` make the findings of a ``summary``, which ``text`` and ``page``
print. ``pairing`` matches two runs' groups, and ``difference`` compares them. Both commands learn
from ``masks`` which ranks were masked.
"""
