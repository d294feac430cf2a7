"""The name of the native module in DeepEP 1.x."""

from deep_ep._C import *  # noqa: F403
