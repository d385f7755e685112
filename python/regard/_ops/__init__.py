"""Regard's own functions, and the torch operators and derivatives behind them."""
