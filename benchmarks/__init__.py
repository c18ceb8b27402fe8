"""Side-by-side timings against other libraries. Run `make bench`."""
