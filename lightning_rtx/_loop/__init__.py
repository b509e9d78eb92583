"""What the front ends share in which the user writes the loop."""
