"""What a resume needs, taken from live objects and put back."""
