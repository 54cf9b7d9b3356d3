"""The vocabulary that the launcher, the router and the workers share."""
