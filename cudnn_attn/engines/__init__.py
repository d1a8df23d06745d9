"""The engines that compute attention, and the choice between them."""
