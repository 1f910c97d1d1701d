"""The ways of rounding, one in each file. quant/efforts.py lists them."""
