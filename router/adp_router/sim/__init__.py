"""Modelled ranks: run by `simulate`, served over sockets by `emulate`, and driven by `demo`."""
