"""The credit model: MSIS over approval, drawing and default, with XGBoost beside it."""
