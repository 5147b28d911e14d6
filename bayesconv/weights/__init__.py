"""What a random weight is made of: noise, a posterior and a prior."""
