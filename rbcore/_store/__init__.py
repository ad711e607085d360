"""Where rows lie, and the indexes over them."""
