"""Questions that are asked of past traffic: backtest, lift, explain, verify, compare, and what is held on a person."""
