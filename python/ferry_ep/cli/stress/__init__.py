"""``ferry-ep stress``, which runs several jobs at once on random work and checks every row.

``supervise`` starts the jobs, whose ranks run ``job``. ``workload`` draws the operations, ``rows``
generates their data, and ``oracle`` checks the results.
"""
