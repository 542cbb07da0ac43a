"""The parts of `Session`: its answers to each hand, and the books that both keep. Only `Session` calls them."""
