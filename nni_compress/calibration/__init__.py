"""Running batches past a model's layers to collect statistics, for any compression method.

There are two *streams*: hooks on an ordinary forward pass (`hook_stream`), and passes that wait at
each layer in turn (`sequential`). Both feed a `Collector`.
"""
