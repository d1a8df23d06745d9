"""`tune`: the search for each pass's fastest config, its sample inputs and the timer."""
