"""What `sotto doctor` and "Check model" find out."""
