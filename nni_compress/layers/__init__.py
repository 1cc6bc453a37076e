"""What each type of layer is. One adapter holds all that is known about a type."""
