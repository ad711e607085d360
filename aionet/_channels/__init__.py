"""Sessions that outlive their connections. The replay service uses them too."""
