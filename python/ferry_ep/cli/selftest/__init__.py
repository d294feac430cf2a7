"""``ferry-ep selftest``, which checks that every back end gives the committed fingerprints."""
