"""Results that are named by what they were made from, and kept between runs."""
