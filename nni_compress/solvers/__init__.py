"""The maths of refitting a layer, as functions of tensors. They know nothing of models.

A weight `W` is `[groups, outputs, inputs]`. For the layer's inputs `X` and its target outputs `Y`,
the *Hessian* `H` is `X'X` and `C` is `Y'X`, both divided by the number of samples. The *prior* `W0`
is the weight that a ridge pulls towards.
"""
