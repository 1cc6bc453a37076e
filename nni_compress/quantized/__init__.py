"""The quantised weight: what it stores, its reference computation, and how it finds a backend."""
