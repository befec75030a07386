"""One file for each kind of layer. A layer lists its `parameters`, which are packed and sized from
that list alone, and has an `add_ops` that writes its part of the forward pass.

A mixer, such as attention, joins a token to earlier ones, and has a `cache_spec`. The others work
on each token alone.
"""
