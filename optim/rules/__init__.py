"""One record for each optimizer, and the vocabulary in which their arithmetic is written."""
