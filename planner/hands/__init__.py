"""The parts of `Session`: its answers to each hand, and the bookkeeper that both keep. Only `Session` calls them."""
