"""Handles on the engines and the reference, and the child processes behind them."""
